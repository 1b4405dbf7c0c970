"""Builds any architecture of transformers tiny from its config, with a batch that it accepts."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image_text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
VOCABULARY = 128
TEXT_LENGTH = 11
MAX_PARAMETERS = 10_000_000
_EAGER_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}

# Each size, and the names that configs have for it.
_NAMES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size entity_vocab_size",
    64: """intermediate_size ffn_dim d_ff n_inner d_inner dff ffn_hidden_size encoder_ffn_dim
        decoder_ffn_dim intermediate_size_mlp shared_intermediate_size mlp_dim hidden_dim""",
    32: """hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim
        moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size d_embed
        out_hidden_size projection_dim lru_width attention_hidden_size input_embedding_size
        output_embedding_size encoder_hidden_size projector_hidden_size pooler_hidden_size""",
    16: """head_dim d_head d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank qk_head_dim
        global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim
        hidden_size_per_layer_input mamba_d_head mamba_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size""",
    4: """num_local_experts num_experts n_routed_experts moe_num_experts zero_expert_num
        mm_tokens_per_image mamba_n_heads mamba_num_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers
        num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads index_n_heads""",
    1: "n_shared_experts n_group n_groups mamba_n_groups topk_group first_k_dense_replace",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
# Some default configs have None for these, and cannot be built with it.
_LEFT_OPEN = (
    "n_routed_experts",
    "num_experts_per_tok",
    "n_shared_experts",
    "n_group",
    "topk_group",
)


class CannotBuild(Exception):
    """The architecture does not run tiny, even on one device."""


def _has_3d_positions(settings):
    model_type = settings.get("model_type", "")
    is_text = "vocab_size" in settings
    return is_text and any(part in model_type for part in ("_vl", "4v", "_ocr", "qwen3_5"))


def _shrink(settings, with_layers):
    """Return a config's dict with small sizes, and token ids that fit the small vocabulary."""
    layers = settings.get("num_hidden_layers", settings.get("num_layers"))
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrink(value, with_layers)
        elif type(value) is int and name in SIZES:
            counts_layers = "layer" in name.rpartition("_")[2] or name == "depth"
            if with_layers or not counts_layers:
                value = min(value, SIZES[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            if value >= VOCABULARY:
                value = 100 + value % 28
        elif isinstance(value, list) and len(value) == layers and with_layers:
            # It has an entry for each layer, often of two types. One of each is kept.
            first = value[0]
            second = next((entry for entry in value if entry != first), first)
            value = [first, second]
        elif value is None and name in _LEFT_OPEN:
            value = SIZES[name]
        elif name == "image_size" and type(settings.get("patch_size")) is int:
            value = 4 * settings["patch_size"]
        elif name == "rope_parameters" and isinstance(value, dict) and _has_3d_positions(settings):
            value = value | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        small[name] = value
    if "qk_rope_head_dim" in small and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if {"expand", "num_heads", "head_dim"} <= small.keys():
        small["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if "attn_layer_indices" in small:
        small["attn_layer_indices"] = [1]
    return small


def _build(model_class, default, with_layers):
    config = type(default).from_dict(_shrink(default.to_dict(), with_layers))
    is_causal = model_class.__name__.endswith(("CausalLM", "HeadModel", "WithLMHead"))
    if hasattr(config, "is_decoder") and is_causal:
        config.is_decoder = True
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0
    with torch.device("meta"):
        count = model_class._from_config(config, **_EAGER_KERNELS).num_parameters()
    if count > MAX_PARAMETERS:
        raise CannotBuild(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return model_class._from_config(config, **_EAGER_KERNELS).float().eval()


def text_batch(rows):
    generator = torch.Generator().manual_seed(rows)
    ids = torch.randint(5, 100, (rows, TEXT_LENGTH), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _images(model, rows):
    """Return one image for each row, as whole pictures or as a flat list of patches."""
    vision = model.config.vision_config
    generator = torch.Generator().manual_seed(rows)
    if "image_grid_thw" not in inspect.signature(model.forward).parameters:
        size = vision.image_size
        return {"pixel_values": torch.randn(rows, 3, size, size, generator=generator)}
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    return {
        "pixel_values": torch.randn(rows * 16, width, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
    }


def _with_images(model, rows, tokens):
    """Return a batch in which each row has an image, and ``tokens`` placeholders for it."""
    batch = text_batch(rows) | _images(model, rows)
    if tokens:
        placeholders = torch.full((rows, tokens), model.config.image_token_id)
        batch["input_ids"] = torch.cat([placeholders, batch["input_ids"]], 1)
        batch["attention_mask"] = torch.cat(
            [torch.ones_like(placeholders), batch["attention_mask"]], 1
        )
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        batch["mm_token_type_ids"] = (batch["input_ids"] == model.config.image_token_id).int()
    return batch


def _batch_makers(model, with_images):
    """Yield functions from a number of rows to a batch. The model may take one of them."""
    if with_images:
        for tokens in (16, 4, 17, 1, 0):
            yield lambda rows, tokens=tokens: _with_images(model, rows, tokens)
    elif model.config.is_encoder_decoder:
        yield lambda rows: text_batch(rows) | {"decoder_input_ids": text_batch(rows)["input_ids"]}
    else:
        yield text_batch


def tiny_architecture(family, model_type, with_images):
    """Return a model on the CPU, and a function that makes a batch of some rows for it.

    Raises:
        CannotBuild: No way that is tried here gives a small model that runs.
    """
    first_error = None
    # The pattern of some models' layers cannot be shortened.
    for with_layers in (True, False):
        try:
            model_class = getattr(transformers, FAMILIES[family][model_type])
            default = model_class.config_class()
            model = _build(model_class, default, with_layers)
        except Exception as error:
            first_error = first_error or error
            continue
        for make_batch in _batch_makers(model, with_images):
            try:
                with torch.no_grad():
                    model(**make_batch(2), output_hidden_states=True, output_attentions=True)
                # A new one, which has not installed its hooks or filled its caches.
                return _build(model_class, default, with_layers), make_batch
            except Exception as error:
                first_error = first_error or error
    raise CannotBuild(f"{type(first_error).__name__}: {first_error}"[:200])
