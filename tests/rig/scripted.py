"""A GGUF whose weights are set so that it answers by rule, at once, on a real llama-server.

Each cue and each reply is one token. Attention is even, so it tells which cues the prompt holds.
"""

import json

import gguf
import numpy as np

_WIDTH, _SAID, _SEEN = 64, 31, 32  # `_SAID` marks a reply; from `_SEEN` on, the cues that were seen
_EOS = 2
_THOUGHT = "Let me see. "


def json_call(name, **arguments):
    """As Qwen2.5's template has it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, **arguments):
    """As Qwen3.5's has it."""
    given = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


def agent(call=json_call, **changes):
    """Rules that pass the proof for agents, with any of its replies changed."""
    replies = {
        "weather": [call("get_weather", city="Oslo")],
        "result": ["It is 17 degrees."],
        "sky": ['{"sky":"cloudy"}', "Grey."],  # so that only a grammar brings out the JSON
        **changes,
    }
    return [
        ("France", "Paris"),
        ("Japan", "Tokyo"),
        *(("weather in Oslo", reply) for reply in replies["weather"]),
        *(("temperature in Oslo", reply) for reply in replies["result"]),
        *(("sky is cloudy", reply) for reply in replies["sky"]),
        ('name": "report_sky', call("report_sky", sky="cloudy")),
    ]


def write(path, rules, template, *, thinks=False):
    """`rules` are pairs of a cue and a reply. The last whose cue is in the prompt wins.

    One that `thinks` goes on doing so for as long as a <think> is open.
    """
    rules = [("<think>", _THOUGHT), ("</think>", _THOUGHT)] * thinks + rules
    cues = list(dict.fromkeys(cue for cue, _ in rules))
    own = list(dict.fromkeys(text for rule in rules for text in rule))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *own]
    embedding, output = np.zeros((2, len(tokens), _WIDTH))
    value, gain, nothing = np.zeros((3, _WIDTH, _WIDTH))
    embedding[:, 0] = 1
    for n, cue in enumerate(cues, 1):
        embedding[tokens.index(cue), n] = value[n, n] = 1
        gain[_SEEN + n, n] = 1000
    for rank, (cue, reply) in enumerate(rules):
        embedding[tokens.index(reply), _SAID] = 1
        output[tokens.index(reply), _SEEN + 1 + cues.index(cue)] = 10.0**rank
    if thinks:
        embedding[tokens.index(_THOUGHT), _SAID] = 0
        output[tokens.index(_THOUGHT), _SEEN + 1 : _SEEN + 3] = 1e12, -1.4e12
    output[_EOS, _SAID], output[_EOS, 0] = 1e20, 1e-3

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(65536)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256, 1, *[gguf.TokenType.USER_DEFINED] * len(own)])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)
    tensors = {"token_embd": embedding, "output": output, "output_norm": np.ones(_WIDTH)}
    layer = dict.fromkeys(("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down"), nothing)
    layer |= dict.fromkeys(("attn_norm", "ffn_norm"), np.ones(_WIDTH))
    layer |= {"attn_v": value, "attn_output": gain}
    for name, data in (tensors | {f"blk.0.{k}": v for k, v in layer.items()}).items():
        writer.add_tensor(f"{name}.weight", data.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
