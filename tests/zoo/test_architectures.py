"""Tiny configurations of other people's architectures."""

import pytest
import timm
import torch
import torchvision
import transformers

from tests.zoo.compare import assert_unchanged

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
USUAL = {}
GROUPED = {"num_key_value_heads": 1}
TEXT_MODELS = {
    **dict.fromkeys(("bert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "gpt_neox"), USUAL),
    **dict.fromkeys(("gpt2", "bloom", "falcon", "opt", "phi", "mamba", "rwkv"), USUAL),
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma2", "mixtral"), GROUPED),
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
FROM_TIMM = (
    *("test_vit", "test_convnext", "test_efficientnet", "test_nfnet", "test_byobnet"),
    *("test_mambaout", "mobilevit_xxs", "efficientvit_b0", "ghostnet_050"),
)
FROM_TORCHVISION = ("resnet18", "squeezenet1_1", "shufflenet_v2_x0_5", "mobilenet_v3_small", "mnasnet0_5")


@pytest.mark.parametrize("checkpoints", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_from_transformers(name, checkpoints):
    def make():
        config = transformers.AutoConfig.for_model(name, **TINY, **TEXT_MODELS[name], use_cache=False)
        model = transformers.AutoModel.from_config(config).train()
        if checkpoints and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable()
        return model

    tokens = torch.arange(3, 19).reshape(2, 8)
    keywords = {"input_ids": tokens, **({"decoder_input_ids": tokens} if name in ("t5", "bart") else {})}
    assert assert_unchanged(make, keywords=keywords).module_steps


@pytest.mark.parametrize("name", FROM_TIMM)
def test_from_timm(name):
    side = 160 if name == "test_vit" else 64
    assert assert_unchanged(lambda: timm.create_model(name), (torch.randn(2, 3, side, side),)).module_steps


@pytest.mark.parametrize("name", FROM_TORCHVISION)
def test_from_torchvision(name):
    images = torch.randn(2, 3, 64, 64)
    assert assert_unchanged(lambda: torchvision.models.get_model(name), (images,)).module_steps
