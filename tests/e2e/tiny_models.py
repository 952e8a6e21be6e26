"""Tiny random models that transformers makes from a config.json in the spelling of the family's published models."""

import json

from harness import MODEL, copy_model

_LLAMA = json.loads((MODEL / "config.json").read_text())
# On two tensor ranks, the middle key-value head serves queries of both.
SMALL = {key: _LLAMA[key] for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")} | {
    "hidden_size": 96,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "initializer_range": 0.1,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
GEMMA3 = SMALL | {
    "model_type": "gemma3_text",
    "head_dim": 16,
    "query_pre_attn_scalar": 20,
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
MINISTRAL3 = SMALL | {
    "model_type": "ministral3",
    "head_dim": 16,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 4, "patch_size": 2}
GEMMA4 = SMALL | {
    "model_type": "gemma4_text",
    "head_dim": 8,  # Scores are not scaled, so larger heads magnify fp32's rounding, in PyTorch too.
    "sliding_window": 9,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.4,
            "factor": 2.0,
        },
    },
}
# On two tensor ranks, one has two key heads of each delta net and the other has one.
HYBRID = SMALL | {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_TOWER |= {"num_position_embeddings": 4, "out_hidden_size": SMALL["hidden_size"]}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 3, 4], "long_factor": [2, 4, 8, 16, 24, 32]}

# By model_type. The tests of test_families.py that take `base` run on each.
CONFIGS = {
    "phi3": SMALL
    | {
        "partial_rotary_factor": 0.75,
        "sliding_window": 9,
        "max_position_embeddings": 32768,
        "original_max_position_embeddings": 1024,
        "rope_scaling": LONGROPE,
    },
    "smollm3": SMALL | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "olmo2": SMALL | {"rope_theta": 5e5},
    "olmo3": SMALL | {"num_hidden_layers": 4, "sliding_window": 9, "rope_theta": 5e5, "rope_scaling": YARN},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": GEMMA3,
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "mm_tokens_per_image": 1,
    },
    # Like the largest mixture: its values are its keys in the full layer.
    "gemma4_text": GEMMA4
    | {"attention_k_eq_v": True, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_bias": True}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 16}
    | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
    # Like the small models: two layers reuse the first one's keys and values, and one the second's.
    "gemma4": {
        "text_config": GEMMA4
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 3, "use_double_wide_mlp": True, "global_head_dim": 16}
        | {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": SMALL["vocab_size"]}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        "tie_word_embeddings": False,
    },
    "qwen3_moe": SMALL | EXPERTS | {"decoder_sparse_step": 2},
    "qwen3_5": {"text_config": HYBRID, "vision_config": QWEN_TOWER},
    "qwen3_5_text": HYBRID | {"attention_bias": True, "linear_conv_kernel_dim": 3},
    "qwen3_5_moe": {"text_config": HYBRID_MOE, "vision_config": QWEN_TOWER},
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE
    | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": None, "rope_theta": 500.0},
    # Two tensor ranks hold whole experts, and three hold a part of each.
    "gpt_oss": SMALL
    | {"head_dim": 16, "sliding_window": 9, "rope_theta": 500, "rope_scaling": YARN | {"truncate": False}}
    | {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 3}
    | {"swiglu_alpha": 1.3, "swiglu_limit": 1.25},
    "ministral3": MINISTRAL3,
    "mistral3": {
        "text_config": MINISTRAL3,
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8},
        "tie_word_embeddings": False,
        "image_token_index": 300,
    },
    "granite": SMALL
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
        "attention_bias": True,
        "mlp_bias": True,
    },
}
# transformers cuts their texts into words by a rule of its own, which their published tokenizers also have.
OWN_WORD_RULE = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def make_model(folder, family, **saving):
    """With the tiny Llama's tokenizer. Its norms and biases are random too, so that a misplaced one shows."""
    import torch
    from transformers import AutoConfig, AutoTokenizer

    text = json.dumps(CONFIGS[family] | {"model_type": family})
    (copy_model(folder) / "config.json").write_text(text)
    config = AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = model_class(config).from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith(("bias", "scale")):
            weight += 0.2 * torch.randn_like(weight)
        if name.endswith("A_log"):  # As they are drawn, most heads would forget everything within a token.
            weight.copy_(torch.linspace(-5, 0, len(weight)))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **saving)
    (folder / "config.json").write_text(text)
    if family in OWN_WORD_RULE:
        rule = json.loads(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
        stored = json.loads((folder / "tokenizer.json").read_text())
        stored |= {part: rule[part] for part in ("normalizer", "pre_tokenizer")}
        (folder / "tokenizer.json").write_text(json.dumps(stored))
    return folder
