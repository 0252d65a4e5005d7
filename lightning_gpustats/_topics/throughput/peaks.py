"""Dense peaks of one torch device, in TFLOP/s.

All are second-hand, by way of these projects:
  E  stas00/ml-engineering, the chapter on accelerators
  Q  IST-DASLab/llmq, sol.cpp, which copies NVIDIA's white papers
  L  Lightning's table, for the cards that it has right
  T  torchtitan
  C  Composer
  M  Benchmarks that quote the card's data sheet
  V  The tables for MFU in several open training frameworks, which agree
  R  ROCm's pages on microarchitecture
A * marks a row with a figure that is worked out from cores and clock, or halved from a sparse one.
"""

from typing import Any

import torch

_COLUMNS = {"fp32": 0, "tf32": 1, "fp16": 2, "bf16": 3, "fp8": 4}
_Row = tuple[float | None, ...]

# fmt: off
_NVIDIA: dict[tuple[str, ...], _Row] = {
    ("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"): (15.7, None, 125, None, None),  # L
    ("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB"): (14, None, 112, None, None),  # L
    ("Tesla T4",):                                    (8.1, None, 65, None, None),  # L
    ("A100-SXM4-40GB", "A100-SXM4-80GB", "A100-PCIE-40GB", "A100 80GB PCIe"):
                                                      (19.5, 156, 312, 312, None),  # E Q
    ("A800-SXM4-40GB", "A800-SXM4-80GB", "A800 80GB PCIe"):
                                                      (19.5, 156, 312, 312, None),  # V; an A100's chip
    ("A10G",):                                        (35, 35, 70, 70, None),  # M
    ("A10",):                                         (31.2, 62.5, 125, 125, None),  # C
    ("A40",):                                         (37.4, 74.8, 149.7, 149.7, None),  # Q L
    ("RTX A5000",):                                   (27.8, 55.6, 111.1, 111.1, None),  # *
    ("RTX A6000",):                                   (38.7, 77.4, 154.8, 154.8, None),  # Q L
    ("L4",):                                          (30.3, 60, 121, 121, 242),  # Q L
    ("L40",):                                         (90.5, 90.5, 181, 181, 362),  # Q L
    ("L40S",):                                        (91.6, 183, 362, 362, 733),  # E Q
    ("RTX 6000 Ada Generation",):                     (91.1, 182, 364, 364, 728),  # E Q *
    ("H100 80GB HBM3", "H200", "GH200 480GB", "GH200 120GB", "GH200 144G HBM3e"):
                                                      (67, 495, 989, 989, 1979),  # E
    ("H100 PCIe",):                                   (51, 378, 756, 756, 1513),  # E Q
    ("H100 NVL", "H200 NVL"):                         (60, 418, 835, 835, 1671),  # T L *
    ("H20", "H20-3e"):                                (None, 74, 148, 148, 296),  # V *
    ("B300 SXM6 AC",):                                (75, 1125, 2250, 2250, 4500),  # E; fp32 is NVIDIA's
    ("B200",):                                        (None, 1125, 2250, 2250, 4500),  # E T; fp32 is disputed
    ("GB200",):                                       (80, 1250, 2500, 2500, 5000),  # E T
    ("RTX PRO 6000 Blackwell Workstation Edition",):  (126, 252, 504, 504, 1008),  # Q *
    ("RTX PRO 6000 Blackwell Server Edition",):       (120, 240, 480, 480, 960),  # *
    # With fp32 accumulation, which is torch's default.
    ("GeForce RTX 3090",):                            (35.6, 35.6, 71, 71, None),  # Q L
    ("GeForce RTX 4080",):                            (48.7, 48.7, 97.5, 97.5, 195),  # Q L
    ("GeForce RTX 4090",):                            (82.6, 82.6, 165.2, 165.2, 330),  # Q L
    ("GeForce RTX 5090",):                            (104.8, 104.8, 209.5, 209.5, 419),  # Q L *
}
# By architecture and compute units, since AMD's names do not tell the cards apart.
_AMD: dict[tuple[str, int], _Row] = {
    ("gfx90a", 104): (45.3, None, 181, 181, None),  # MI210, or one die of an MI250. R T
    ("gfx90a", 110): (47.9, None, 191.5, 191.5, None),  # One die of an MI250X. R T *
    ("gfx942", 304): (163.4, 653.7, 1307, 1307, 2615),  # MI300X, MI325X. R E
    ("gfx950", 256): (157.3, None, 2500, 2500, 5000),  # MI355X. E T
}
# fmt: on
_BY_NAME = {name: row for names, row in _NVIDIA.items() for name in names}


def peak_tflops(card: Any, dtype: str | None) -> float | None:
    """Returns a card's peak.

    `card` is torch's device properties. Whole names only: slices and relatives contain a card's name.
    """
    if torch.version.hip:
        row = _AMD.get((card.gcnArchName.partition(":")[0], card.multi_processor_count))
        if "MI350" in card.name:  # It has the MI355X's units, at a lower clock.
            return None
    else:
        row = _BY_NAME.get(card.name.removeprefix("NVIDIA "))
    peak = row[_COLUMNS[dtype]] if row and dtype in _COLUMNS else None
    accumulates_in_fp16 = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    if peak and dtype == "fp16" and accumulates_in_fp16 and "GeForce" in card.name:
        return 2 * peak
    return peak
