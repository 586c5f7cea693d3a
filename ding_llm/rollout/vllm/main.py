"""The program of vLLM's process. It is run by its path, and does nothing between two calls of its parent."""

import itertools
import math
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

# Passes through the model in one call, unless a reply ends first.
_STEPS_PER_CALL = 16
# The inputs that have one entry for an image. The others have one for each of its tiles or patches.
_PER_IMAGE_INPUTS = ("image_grid_thw", "num_patches")


class _Server:
    """Holds vLLM's engine. Each public method is a call that `VllmProcess` can make."""

    def start(self, arguments: dict[str, Any], device_type: str) -> int:
        """Start the engine, and return the context length that it has room for."""
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext

        if current_platform.device_type != device_type:
            found = current_platform.device_type or "no device here"
            raise ValueError(f"This build of vLLM runs on {found}, and model.device is {device_type}.")
        # This context has the batch sizes for throughput, not those for latency.
        self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments), UsageContext.LLM_CLASS)
        model = self._engine.model_config
        model.max_logprobs = model.get_vocab_size()  # From here on, it only limits what a request may ask for.
        self._live: set[str] = set()
        self._adapter: Any = None
        self._adapter_ids = itertools.count(1)
        self._images: dict[str, Any] = {}
        return int(model.max_model_len)

    def step(
        self, new: Mapping[int, tuple[list[int], list[tuple[str, int, int]], dict[str, Any]]], aborted: Sequence[int]
    ) -> list[tuple[int, list[int], list[float], list[list[int]], str | None]]:
        """Abort and add requests, then decode. Returns (request, new tokens, log-probs, kept ids, finish reason)."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._abort({str(key) for key in aborted})
        for key, (prompt, spans, fields) in new.items():
            sampling = SamplingParams(**fields, output_kind=RequestOutputKind.DELTA)
            self._engine.add_request(str(key), self._input(prompt, spans), sampling, lora_request=self._adapter)
            self._live.add(str(key))
        pieces = []
        live_before = len(self._live)
        for _ in range(_STEPS_PER_CALL):
            for output in self._engine.step():
                (piece,) = output.outputs
                logprobs, kept = _read_logprobs(piece.logprobs) if piece.token_ids else ([], [])
                pieces.append((int(output.request_id), list(piece.token_ids), logprobs, kept, piece.finish_reason))
                if output.finished:
                    self._live.remove(output.request_id)
            if len(self._live) < live_before:
                break
        return pieces

    def clear(self) -> None:
        """Drop all requests, and all that the weights have computed."""
        self._abort(set(self._live))
        # On a GPU, the next batch is under way before the last one is read.
        for _ in range(self._engine.vllm_config.max_concurrent_batches):
            self._engine.step()
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("The prefix cache is still in use.")
        self._engine.reset_encoder_cache()

    def add_image(self, digest: str, arrays: Mapping[str, Any]) -> None:
        import torch
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        tensors, fields = {}, {}
        for name, array in arrays.items():
            tensor = torch.from_numpy(array)
            tensors[name] = tensor.to(self._engine.model_config.dtype) if tensor.is_floating_point() else tensor
            if name in _PER_IMAGE_INPUTS:
                fields[name] = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
            else:
                fields[name] = MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(tensor)]))
        (self._images[digest],) = MultiModalKwargsItems.from_hf_inputs(tensors, fields)["image"]

    def drop_image(self, digest: str) -> None:
        del self._images[digest]

    def dtype(self) -> Any:
        return self._engine.model_config.dtype

    def load_adapter(self, folder: str | None) -> None:
        """Sample with this adapter from now on, or with none."""
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = None
        if folder:
            number = next(self._adapter_ids)  # Under an id that it has seen, vLLM keeps the old weights.
            self._adapter = LoRARequest(f"policy-{number}", number, folder)
            self._engine.add_lora(self._adapter)

    def on_workers(self, method: str, *args: Any) -> Any:
        """Call a method of vLLM's workers or of worker_extension.py, and return each worker's result."""
        return self._engine.collective_rpc(method, args=args)

    def sleep(self, level: int) -> None:
        self._engine.sleep(level)

    def wake(self, part: str) -> None:
        self._engine.wake_up([part])

    def shut_down(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.engine_core.shutdown()

    def _input(self, prompt: list[int], spans: list[tuple[str, int, int]]) -> Any:
        """A prompt that vLLM takes as it is. Its caches tell images apart by their digests."""
        import torch
        from vllm.inputs import mm_input, tokens_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        if not spans:
            return tokens_input(prompt)
        digests = [digest for digest, _, _ in spans]
        places = [
            PlaceholderRange(start, stop - start, is_embed=torch.tensor(prompt[start:stop]) == prompt[start])
            for _, start, stop in spans
        ]
        items = MultiModalKwargsItems({"image": [self._images[digest] for digest in digests]})
        return mm_input(prompt, items, {"image": digests}, {"image": places})

    def _abort(self, keys: set[str]) -> None:
        self._engine.abort_request(list(keys & self._live))
        self._live -= keys


def _read_logprobs(flat: Any) -> tuple[list[float], list[list[int]]]:
    """For each position, the sampled token's log-prob, which comes first, and those of the likeliest that were kept."""
    logprobs, kept = [], []
    for start, end in zip(flat.start_indices, flat.end_indices, strict=True):
        logprobs.append(flat.logprobs[start])
        likeliest = zip(flat.token_ids[start + 1 : end], flat.logprobs[start + 1 : end], strict=True)
        kept.append([token for token, logprob in likeliest if logprob > -math.inf])
    return logprobs, kept


def _serve(connection: Connection) -> None:
    sys.path.append(os.path.dirname(__file__))  # For worker_extension.py. Coming last, it hides no other module.
    server = _Server()
    try:
        while True:
            method, args = connection.recv()
            try:
                answer: tuple[str | None, Any] = None, getattr(server, method)(*args)
            except Exception as error:
                traceback.print_exc()
                answer = f"{type(error).__name__}: {error}", None
            connection.send(answer)
    except (EOFError, ConnectionError):
        server.shut_down()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
    os._exit(0)  # vLLM's threads could hold up a usual exit.
