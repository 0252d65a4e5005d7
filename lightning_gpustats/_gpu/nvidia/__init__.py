"""NVIDIA's two sources: NVML through the pynvml binding, and the nvidia-smi program."""
