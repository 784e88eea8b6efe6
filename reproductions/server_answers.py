"""vLLM's server gives a wrong answer.

Usage: server_answers.py likeliest | samples | beams | responses. Needs only vLLM. Exits 1 when the fault shows.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import httpx
import tokenizers
import torch
import transformers


def likeliest(post):
    """With top_logprobs=1, the one token that is listed must be the likeliest, whichever was drawn."""
    chat = {"messages": [{"role": "user", "content": "t5"}], "max_tokens": 1, "logprobs": True, "top_logprobs": 1}
    answers = [post("/v1/chat/completions", **chat, temperature=0, logit_bias=bias) for bias in ({}, {9: 100})]
    listed = [answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["token"] for answer in answers]
    print(f"listed as the likeliest after the same prompt: {listed}")
    return listed[0] != listed[1]


def samples(post):
    """Four samples that stop at different steps must all come back. This route is open by default up to 0.28."""
    params = {"n": 4, "seed": 0, "max_tokens": 30, "stop_token_ids": [9], "allowed_token_ids": [6, 7, 8, 9]}
    choices = post("/inference/v1/generate", token_ids=[5], sampling_params=params)["choices"]
    print(f"choices: {len(choices)}")
    return len(choices) != 4


def beams(post):
    """Most of this tokenizer's tokens are special, and none of those may be in a beam's text."""
    choices = post("/v1/completions", prompt=[5], max_tokens=3, n=3, use_beam_search=True)["choices"]
    print([choice["text"] for choice in choices])
    return any("<" in choice["text"] for choice in choices)


def responses(post):
    """One conversation must be as many tokens on the Responses route as on the chat route."""
    messages = [{"role": "user", "content": "t5"}]
    chat = post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"]
    other = post("/v1/responses", input=messages, max_output_tokens=1)["usage"]["input_tokens"]
    print(f"the prompt has {chat} tokens on the chat route, and {other} on the Responses route")
    return chat != other


def write_model(folder):
    torch.manual_seed(0)
    names = [f"t{token}" if token < 16 else f"<{token}>" for token in range(64)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}, "t0"))
    words.add_special_tokens(names[16:])
    # As in Llama 3, the tokenizer begins a text with a special token, and so does the template.
    words.post_processor = tokenizers.processors.TemplateProcessing(single="<16> $A", special_tokens=[("<16>", 16)])
    template = "<16>{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="t2", chat_template=template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)


shows = {each.__name__: each for each in (likeliest, samples, beams, responses)}[sys.argv[1]]
write_model(folder := tempfile.mkdtemp())
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
options = [
    "--host=127.0.0.1",
    f"--port={port}",
    "--enforce-eager",
    "--max-model-len=512",
    "--kv-cache-memory-bytes=128M",
]
server = subprocess.Popen([sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={folder}", *options])
client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
try:
    while server.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            client.get("/health")
            break
        time.sleep(1)
    sys.exit(int(shows(lambda path, **body: client.post(path, json=body).json())))
finally:
    server.terminate()
    server.wait()
