"""What the scan knows by name about vLLM, PyTorch and regional wrapping."""

import builtins
import re

WRAPPER = "OptimizedModule"
WRAPPED_ORIGINAL = "_orig_mod"

LAYER_LIST = "ModuleList"
LAYER_LIST_FACTORY = "make_layers"
WRAPPED_ANYWHERE = frozenset({"RMSNorm", "VocabParallelEmbedding", "ParallelLMHead"})

PIPELINE_PLACEHOLDER = "PPMissingLayer"
PIPELINE_BOUNDS = frozenset({"start_layer", "end_layer"})

MATCHED_BY_WRAPPER = frozenset({"Module", "object", "Callable", WRAPPER})
NEVER_A_LAYER = frozenset(
    {*dir(builtins), "None", "NoneType", "Tensor", "Parameter", "Sequence", "Mapping", "IntermediateTensors"}
)

# The model runner calls these after it has wrapped the model.
_ENTRY_POINT = re.compile(
    r"(\w+_)?forward(_\w+)?|compute_logits|get_top_tokens"
    r"|embed_input_ids|embed_multimodal|get_input_embeddings|get_multimodal_embeddings"
    r"|update_physical_experts_metadata"
)
_PRIVATE_OR_SETUP = re.compile(r"_|(init|setup|build|make|create|patch|install|register|bind|dispatch)_")
_MODULE_NAME = re.compile(
    r"\w*(model|module|norm|embed_tokens|embeddings?|head|coder|transformer|backbone|trunk|tower|visual)|wte|ln_f"
)
_LAYER_LIST_NAME = re.compile(r"(\w*_)?(layers?|\w*blocks?|stages)|h")


def is_entry_point(name: str) -> bool:
    return bool(_ENTRY_POINT.fullmatch(name)) and not _PRIVATE_OR_SETUP.match(name)


def is_named_like_a_layer_list(attribute: str) -> bool:
    return bool(_LAYER_LIST_NAME.fullmatch(attribute))


def is_named_like_a_module(attribute: str) -> bool:
    return bool(_MODULE_NAME.fullmatch(attribute))
