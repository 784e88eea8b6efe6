"""vLLM accepts a JSON schema, and then gives a document that breaks it.

Usage: schema_not_enforced.py fallback | not | nullable. Needs only vLLM. Exits 1 when the fault shows.
"""

import json
import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import jsonschema
import tokenizers
import transformers
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

SHORT_WORD = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 2}
SCHEMAS = {
    # The second is enforced when it comes first.
    "fallback": [{"type": "boolean"}, SHORT_WORD],
    "not": [{"enum": ["a", "b"], "not": {"const": "a"}}],
    "nullable": [SHORT_WORD | {"type": ["string", "null"]}],
}

folder = tempfile.mkdtemp()
names = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(names), eos_token_id=0, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(folder)

llm = LLM(folder, enforce_eager=True, max_model_len=512, kv_cache_memory_bytes=2**27)
bias = {names.index("a"): 60, names.index('"'): 40, names.index("t"): 20, 0: 50}
for schema in SCHEMAS[sys.argv[1]]:
    constraint = StructuredOutputsParams(json=schema)
    params = SamplingParams(
        temperature=0, max_tokens=40, frequency_penalty=2, logit_bias=bias, structured_outputs=constraint
    )
    text = llm.generate("x", params)[0].outputs[0].text
    print(f"{schema}: {text}")
sys.exit(int(not jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))))
