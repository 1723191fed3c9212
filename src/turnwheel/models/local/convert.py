"""Converting bf16 safetensors to a Q8_0 GGUF file, one tensor at a time and without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from turnwheel.core.errors import UsageError

Json = dict[str, Any]
Bf16 = NDArray[np.uint16]  # numpy has no bfloat16, so these are the raw bits

Q8_0 = gguf.GGMLQuantizationType.Q8_0
_USE_GGUF = "Name a GGUF file or repository instead."

# (model_type, vocab_size) -> (architecture, llama.cpp's name for the pre-tokenizer).
# The vocabulary size keeps out relatives whose tokenizer splits text differently.
FAMILIES = {
    ("llama", 49152): (gguf.MODEL_ARCH.LLAMA, "smollm"),
    ("smollm3", 128256): (gguf.MODEL_ARCH.SMOLLM3, "smaug-bpe"),
    ("granite", 49159): (gguf.MODEL_ARCH.GRANITE, "refact"),
    ("granitemoehybrid", 100352): (gguf.MODEL_ARCH.GRANITE, "dbrx"),
}


def read_json(path: Path) -> Json:
    data: Json = json.loads(path.read_bytes())
    return data


def read_tensors(folder: Path) -> Iterator[tuple[str, Bf16]]:
    """Yield memory-mapped tensors, with Granite 4's fused MLP split in two."""
    for path in sorted(folder.glob("*.safetensors")):
        raw = np.asarray(np.memmap(path, np.uint8, "r"))
        start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
        header = json.loads(raw[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise UsageError(f"Only BF16 weights can be converted, not {entry['dtype']}. {_USE_GGUF}")
            begin, end = entry["data_offsets"]
            bits = raw[start + begin : start + end].view(np.uint16)
            bits = bits.reshape(entry["shape"])
            if (fused := "shared_mlp.input_linear") in name:
                gate, up = np.split(bits, 2)
                yield name.replace(fused, "mlp.gate_proj"), gate
                yield name.replace(fused, "mlp.up_proj"), up
            else:
                yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), bits


def encode(name: str, bits: Bf16, config: Json) -> NDArray[Any]:
    """Return a tensor as it is stored: Q8_0 for matrices, float32 for vectors."""
    heads = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config["num_key_value_heads"],
    }.get(name.split(".")[-2])
    if heads:  # llama.cpp rotates adjacent pairs, transformers the two halves
        halves = bits.reshape(heads, 2, -1, bits.shape[1])
        bits = halves.swapaxes(1, 2).reshape(bits.shape)
    values = np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return gguf.quantize(values, Q8_0) if values.ndim == 2 else values


def add_hyperparameters(writer: gguf.GGUFWriter, config: Json) -> None:
    heads = config["num_attention_heads"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"].startswith("granite"):
        writer.add_attention_scale(float(config["attention_multiplier"]))
        writer.add_embedding_scale(float(config["embedding_multiplier"]))
        writer.add_residual_scale(float(config["residual_multiplier"]))
        writer.add_logit_scale(float(config["logits_scaling"]))


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    if config.get("bos_token_id") is not None:
        writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)


def read_template(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    if path.exists():
        return path.read_text(encoding="utf-8")
    return str(read_json(folder / "tokenizer_config.json")["chat_template"])


def convert(folder: Path, out: Path) -> None:
    """Write `out`, which appears only once it is complete."""
    config = read_json(folder / "config.json")
    family = FAMILIES.get((config.get("model_type", ""), config.get("vocab_size", 0)))
    if family is None:
        raise UsageError(f"Only Granite 3.3, Granite 4.0 and SmolLM weights can be converted. {_USE_GGUF}")
    arch, pre_tokenizer = family
    tensors = dict(read_tensors(folder))
    if not tensors:
        raise UsageError(f"The repository has no safetensors weights. {_USE_GGUF}")

    partial = out.with_name(out.name + ".part")
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[arch])
    writer.add_name(out.stem)
    add_hyperparameters(writer, config)
    add_tokenizer(writer, folder, config)
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_chat_template(read_template(folder))

    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    for name, bits in tensors.items():
        target = names.get_name(name, try_suffixes=(".weight",))
        if target is None:
            raise UsageError(f"The tensor {name} cannot be converted. {_USE_GGUF}")
        kind = Q8_0 if bits.ndim == 2 else gguf.GGMLQuantizationType.F32
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = bits.size // block * block_bytes
        writer.add_tensor_info(target, bits.shape, np.dtype(np.float32), size, kind)

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, bits in tensors.items():
            writer.write_tensor_data(encode(name, bits, config))
        writer.close()
        partial.replace(out)
    finally:
        writer.close()
        partial.unlink(missing_ok=True)
