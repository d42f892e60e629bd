"""Writes files with llama.cpp's `gguf` package.

formats.gguf has random blocks in each format, and what it decodes them to. split-*.gguf are the parts of one file.
"""

from pathlib import Path

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
# Where each format's block has its f16 scales.
SCALES = {
    TYPES.Q8_0: [0],
    TYPES.Q4_0: [0],
    TYPES.Q4_K: [0, 2],
    TYPES.Q6_K: [208],
    TYPES.Q4_1: [0, 2],
    TYPES.Q5_0: [0],
    TYPES.Q5_1: [0, 2],
    TYPES.Q5_K: [0, 2],
}


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def split() -> None:
    writer = gguf.GGUFWriter(Path(__file__).with_name("split.gguf"), "test", split_max_tensors=2)
    for number, name in enumerate("abc"):
        writer.add_tensor(name, np.full(2, number, np.float32))
    finish(writer)


def formats() -> None:
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(Path(__file__).with_name("formats.gguf"), "test")
    writer.add_uint32("test.count", 7)
    writer.add_int64("test.offset", -3)
    writer.add_float32("test.ratio", 0.5)
    writer.add_bool("test.flag", True)
    writer.add_array("test.words", ["caf\u00e9", ""])
    for kind, places in SCALES.items():
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (2, 512 // length, size), np.uint8)
        for place in places:
            # From subnormal numbers up, with both signs.
            scales = random.normal(size=blocks.shape[:2]) * 10.0 ** random.integers(-6, 3, blocks.shape[:2])
            blocks[:, :, place : place + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
        rows = blocks.reshape(2, -1)
        writer.add_tensor(kind.name, rows, raw_dtype=kind)
        writer.add_tensor(f"{kind.name}.decoded", gguf.dequantize(rows, kind))
    plain = np.array([[1.0, -2.0, 0.5], [3.0, 0.0, 96.0]], np.float32)
    writer.add_tensor("F16", plain.astype(np.float16))
    writer.add_tensor("BF16", gguf.quantize(plain, TYPES.BF16), raw_dtype=TYPES.BF16)
    writer.add_tensor("Q2_K", np.zeros((1, 84), np.uint8), raw_dtype=TYPES.Q2_K)
    finish(writer)


if __name__ == "__main__":
    formats()
    split()
