"""The small pretrained models that the tests fine-tune. Run this module to download them."""

from huggingface_hub import snapshot_download

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer*", "vocab.txt", "special_tokens_map.json"]


def folder(*, download=False):
    return snapshot_download(NAME, allow_patterns=FILES, local_files_only=not download)


if __name__ == "__main__":
    folder(download=True)
    snapshot_download(
        LANGUAGE_MODEL, allow_patterns=[*FILES, "generation_config.json", "vocab.json", "merges.txt"]
    )
