"""Images and embeddings that reach the wrong place, or the wrong request."""

from planted_faults.catalogue import fault
from planted_faults.patching import RUNNER, after, around, before
from planted_faults.recompile import compiled_per_shape, pad_to_bucket

LLAVA, QWEN = {"model": "llava"}, {"model": "qwen2_5_vl"}
QWEN_MODULE = "vllm.model_executor.models.qwen2_5_vl"


@fault("image-channels-reversed", "multimodal.single", "multimodal.server", **LLAVA)
def image_channels_reversed():
    """The tower reads red as blue."""
    around("vllm.model_executor.models.clip:CLIPVisionEmbeddings.forward")(
        lambda original, embeddings, pixels: original(embeddings, pixels.flip(1))
    )


@fault("image-height-and-width-swapped", "multimodal.sizes", **QWEN)
def height_and_width_swapped():
    """M-RoPE gives an image's rows the positions of its columns."""

    @after(f"{QWEN_MODULE}:Qwen2_5_VLForConditionalGeneration.get_mrope_input_positions")
    def _(result, *args):
        result[0][1:] = result[0][1:].flip(0)


@fault("images-of-a-step-reversed", "multimodal.places", "multimodal.mixed", **LLAVA)
def images_of_a_step_reversed():
    """The images that are encoded in one step come back in reverse."""
    around("vllm.model_executor.models.llava:LlavaForConditionalGeneration.embed_multimodal")(
        lambda original, *args, **kwargs: list(original(*args, **kwargs))[::-1]
    )


@fault("split-image-starts-again", "multimodal.chunked", model="idefics3")
def split_image_starts_again():
    """The part of an image in a later chunk is read from the image's start."""
    around("vllm.multimodal.inputs:PlaceholderRange.get_embeds_indices_in_range")(
        lambda original, place, start, end: original(place, 0, end - start)
    )


@fault("block-hash-ignores-images", "multimodal.prefix-cache", **LLAVA)
def block_hash_ignores_images():
    """A block's hash covers its tokens alone, which are the same for any image."""
    around("vllm.v1.core.kv_cache_utils:_gen_mm_extra_hash_keys")(lambda original, *args: ([], 0))


@fault("encoder-cache-changed-in-place", "multimodal.encoder-cache", **LLAVA)
def encoder_cache_changed_in_place():
    """Each use of a cached image scales it in place."""

    @before(f"{RUNNER}._gather_mm_embeddings")
    def _(runner, *args):
        for features in runner.encoder_cache.values():
            features *= 1 if getattr(features, "is_new", True) else 1.2
            features.is_new = False


@fault("embeddings-shifted-by-one", "multimodal.embeddings")
def embeddings_shifted_by_one():
    """A prompt's embeddings are copied one row late."""

    @before("vllm.v1.worker.gpu_input_batch:InputBatch.add_request")
    def _(batch, request):
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds.roll(1, 0)


@fault("tower-tests-its-layers-class", "dispatch.vision-tower", mode="regional", **LLAVA)
def tower_tests_its_layers_class():
    """The vision tower runs only the layers of a class that it knows."""
    from vllm.model_executor.models.clip import CLIPEncoderLayer

    @around("vllm.model_executor.models.clip:CLIPEncoder.forward")
    def _(original, encoder, inputs_embeds, return_all_hidden_states):
        for layer in encoder.layers:
            inputs_embeds = layer(inputs_embeds) if isinstance(layer, CLIPEncoderLayer) else inputs_embeds
        return inputs_embeds


@fault("tower-compiles-per-size", "recompile.image-sizes", **QWEN)
def tower_compiles_per_size():
    """The tower compiles for each number of patches."""
    pad = compiled_per_shape(pad_to_bucket)
    before(f"{QWEN_MODULE}:Qwen2_5_VisionPatchEmbed.forward")(lambda embed, patches: pad(patches))


@fault("images-bypass-compiled-model", "mode.images", mode="compile", **LLAVA)
def images_bypass_compiled_model():
    """A step with an image runs the language model uncompiled."""

    @after(f"{RUNNER}._gather_mm_embeddings")
    def _(result, runner, *args):
        runner.model.language_model.model.do_not_compile = bool(len(result[0]))
