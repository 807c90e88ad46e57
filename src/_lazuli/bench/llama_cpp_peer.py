"""llama.cpp, on the weights of a Llama-style model of Transformers."""

import ctypes
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

# llama.cpp's numbers for its file types.
TYPES = {"f32": 0, "bf16": 32, "q8": 7, "q4": 2}


def write_gguf(model: Any, path: str) -> None:
    import gguf

    config, out = model.config, gguf.GGUFWriter(path, "llama")
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_vocab_size(config.vocab_size)
    out.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        # llama.cpp rotates neighbours, where Transformers rotates halves.
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


class LlamaCpp:
    def __init__(self, source: str, kind: str) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._path = f"{source}.{kind}".encode()
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        if os.path.exists(self._path):
            return
        how = api.llama_model_quantize_default_params()
        how.ftype = TYPES[kind]
        if api.llama_model_quantize(source.encode(), self._path, ctypes.byref(how)) != 0:
            raise RuntimeError(f"llama.cpp cannot convert the model to {kind}")

    def load(self, positions: int, threads: int) -> None:
        api = self._api
        model = api.llama_model_load_from_file(self._path, api.llama_model_default_params())
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        how = api.llama_context_default_params()
        how.n_ctx = how.n_batch = positions
        how.n_threads = how.n_threads_batch = threads
        self._context = api.llama_init_from_model(model, how)
        self._batch = api.llama_batch_init(positions, 0, 1)

    def _feed(self, tokens: Sequence[int], start: int, wanted: int) -> np.ndarray:
        """The logits of the last `wanted` tokens."""
        api, batch = self._api, self._batch
        if start == 0:
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i] = token, start + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = i >= len(tokens) - wanted
        if api.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama.cpp cannot decode the tokens")
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), (wanted, self._words))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self._feed(tokens, 0, len(tokens))

    def generate(self, tokens: Sequence[int], new: int) -> list[float]:
        """The time at the start, and after each token."""
        times, start = [time.perf_counter()], 0
        for _ in range(new):
            tokens, start = [int(self._feed(tokens, start, 1).argmax())], start + len(tokens)
            times.append(time.perf_counter())
        return times
