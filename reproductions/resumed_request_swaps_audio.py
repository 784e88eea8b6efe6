"""A request that resumes in the step in which another one starts trades its audio with that one.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import numpy as np
import tokenizers
import torch
import transformers
from vllm import LLM, SamplingParams

torch.manual_seed(0)
folder = tempfile.mkdtemp()
sizes = {"d_model": 128, "max_source_positions": 50, "vocab_size": 512, "init_std": 0.2}
sizes |= {f"{half}_{key}": 2 for half in ("encoder", "decoder") for key in ("layers", "attention_heads")}
ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
config = transformers.WhisperConfig(begin_suppress_tokens=[], **sizes, **ids)
transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(512)}, "w0"))
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
# Two requests fit, until the second needs another block. It and the third then wait for the first to end.
cache = {"block_size": 32, "num_gpu_blocks_override": 8, "kv_cache_memory_bytes": 2**27}
limits = {"max_model_len": 64, "max_num_batched_tokens": 128, "max_num_seqs": 4}
llm = LLM(folder, dtype="float32", enforce_eager=True, **cache, **limits)


def transcribe(*pitches):
    tones = [np.sin(np.arange(16000, dtype=np.float32) * pitch) for pitch in pitches]
    heard = [{"prompt": "", "multi_modal_data": {"audio": (tone, 16000)}} for tone in tones]
    prompts = [{"encoder_prompt": each, "decoder_prompt": {"prompt_token_ids": [1] * 28}} for each in heard]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    return [output.outputs[0].token_ids for output in outputs]


[second], [third], together = transcribe(0.5), transcribe(2.0), transcribe(0.1, 0.5, 2.0)
print(f"Alone, the second clip gives {second} and the third {third}. In the batch, the third gives {together[2]}")
sys.exit(int(together[2] != third))
