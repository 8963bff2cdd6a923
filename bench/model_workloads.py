"""The whole models of models.py: the libraries' own code at real widths, with random weights and no dropout.

Each is in bfloat16. Language models have a few layers, and FLUX.1 has all of its 57 blocks.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

BOTH, INFER, TRAIN = ("infer", "train"), ("infer",), ("train",)
PHASES = {
    "flux": INFER,
    "flux_fp8": INFER,
    "qwen3_moe": INFER,
    "qwen3_prefill": INFER,
    "qwen3_decode": INFER,
    "vit": BOTH,
    "bert": BOTH,
    "gpt2": BOTH,
    "qwen3": TRAIN,
    "qwen3_lora": TRAIN,
}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8, "tie_word_embeddings": True}
QWEN3_30B_A3B = {"hidden_size": 2048, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
CACHE_LENGTH = 1024


class Task(nn.Module):
    """Gives the logits, and with labels the loss before them."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> tuple[Tensor, ...]:
        output = self.model(inputs, labels=labels)
        return (output.logits,) if labels is None else (output.loss, output.logits)

    def compiled(self, **settings: Any) -> Callable:
        return torch.compile(self, **settings)

    def in_float32(self) -> Task:
        return copy.deepcopy(self).float()


class Prefill(Task):
    """Gives the hidden states. A server applies the head to the last token alone."""

    def forward(self, inputs: Tensor) -> tuple[Tensor]:
        return (self.model(inputs).last_hidden_state,)


class Decoding(Task):
    """One token for each sequence, with a static cache that is half full. Every step is at the same position."""

    def __init__(self, model: nn.Module, batch: int, length: int):
        super().__init__(model)
        self.cache = transformers.StaticCache(model.config, max_cache_len=length)
        shape = batch, model.config.num_key_value_heads, length // 2, model.config.head_dim
        for layer in self.cache.layers:
            layer.update(*(torch.randn(shape, dtype=model.dtype) for _ in range(2)))

    def forward(self, inputs: Tensor) -> tuple[Tensor]:
        logits = self.model(inputs, past_key_values=self.cache, use_cache=True).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return (logits,)

    def in_float32(self) -> Task:
        wide = super().in_float32()
        for layer in wide.cache.layers:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return wide


class Denoising(Task):
    """One step of FLUX.1-dev at 1024 x 1024.

    Blocks of a kind share their weights, so that the contestants and a float32 reference fit on one card. That saves
    no time, since one block's weights are several times the size of L2.
    """

    def __init__(self, small: bool):
        from diffusers import FluxTransformer2DModel

        sizes = {"num_attention_heads": 2, "joint_attention_dim": 32} if small else {}
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True, **sizes).bfloat16()
        super().__init__(model)
        for blocks, count in ((model.transformer_blocks, 19), (model.single_transformer_blocks, 38)):
            blocks.extend([blocks[0]] * (0 if small else count - 1))
        side, words = (4, 8) if small else (64, 512)
        places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
        conditions = {
            "encoder_hidden_states": torch.randn(1, words, model.config.joint_attention_dim),
            "pooled_projections": torch.randn(1, model.config.pooled_projection_dim),
            "timestep": torch.tensor([0.5]),
            "guidance": torch.tensor([4.0]),
            "img_ids": places,
            "txt_ids": torch.zeros(words, 3),
        }
        for name, condition in conditions.items():
            self.register_buffer(name, condition.bfloat16())
        self.shape = 1, side * side, model.config.in_channels
        self.originals = [copy.deepcopy(model)]  # in a list, so that it is no submodule

    def forward(self, inputs: Tensor) -> tuple[Tensor]:
        return self.model(inputs, **dict(self.named_buffers(recurse=False)), return_dict=False)

    def quantise(self) -> None:
        """Leaves Inductor's options alone, which torchao would otherwise set for the whole process."""
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        quantize_(
            self.model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        )

    def compiled(self, **settings: Any) -> Callable:
        self.model.compile_repeated_blocks(fullgraph=True, **settings)
        return self

    def in_float32(self) -> Task:
        return copy.deepcopy(self, {id(self.model): copy.deepcopy(self.originals[0])}).float()


def with_adapters(model: nn.Module) -> nn.Module:
    """Rank 16 on every linear layer but the head. peft keeps adapters in float32."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def architecture(name: str) -> tuple[type, dict[str, Any], tuple[int, ...]]:
    """The class in transformers, its settings, and the shape of its input."""
    gpt2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    bert = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    kind, settings, shape = {
        "gpt2": ("GPT2LMHeadModel", gpt2, (8, 1024)),
        "bert": ("BertForMaskedLM", bert, (16, 512)),
        "vit": (
            "ViTForImageClassification",
            {"num_labels": 1000, "problem_type": "single_label_classification"},
            (64, 3, 224, 224),
        ),
        "qwen3_prefill": ("Qwen3Model", QWEN3_4B, (4, 2048)),
        "qwen3_decode": ("Qwen3ForCausalLM", QWEN3_4B, (8, 1)),
        "qwen3_moe": ("Qwen3MoeModel", QWEN3_30B_A3B, (2, 2048)),
        "qwen3": ("Qwen3ForCausalLM", QWEN3_4B, (2, 2048)),
        "qwen3_lora": ("Qwen3ForCausalLM", QWEN3_4B, (2, 2048)),
    }[name]
    return getattr(transformers, kind), settings, shape


def build(name: str, layers: int, device: str = "cuda", small: bool = False) -> tuple[Task, Tensor, Tensor | None]:
    """The model, its inputs and its labels. `small` shrinks every size, for a check on the CPU."""
    torch.manual_seed(0)
    with torch.device(device):
        if name.startswith("flux"):
            task = Denoising(small)
            if name == "flux_fp8":
                task.quantise()
            return task, torch.randn(task.shape, dtype=torch.bfloat16), None

        kind, settings, shape = architecture(name)
        settings = settings | {"num_hidden_layers": layers, "use_cache": False}
        if small:
            settings |= {"hidden_size": 64, "intermediate_size": 320, "head_dim": 16, "image_size": 32}
            settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 16}
            settings |= {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0, "moe_intermediate_size": 32}
            shape = (2, 3, 32, 32) if name == "vit" else (2, min(shape[1], 12))
        config = kind.config_class(**settings)
        model = kind._from_config(config, dtype=torch.bfloat16).bfloat16()  # its buffers too
        if name == "vit":
            return Task(model), torch.randn(shape, dtype=torch.bfloat16), torch.randint(config.num_labels, shape[:1])
        if name == "gpt2":  # it would warn that it has to guess, and so break the graph
            model.loss_type = "ForCausalLM"
        if name == "qwen3_decode":
            task = Decoding(model, shape[0], 16 if small else CACHE_LENGTH)
        elif name in ("qwen3_prefill", "qwen3_moe"):
            task = Prefill(model)
        else:
            task = Task(with_adapters(model) if name == "qwen3_lora" else model)
        return task, torch.randint(config.vocab_size, shape), torch.randint(config.vocab_size, shape)
