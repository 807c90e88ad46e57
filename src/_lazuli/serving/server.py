"""`python -m lazuli serve`: Transformers' own server, whose model is loaded onto the device."""

import functools
from typing import Any
from unittest import mock

from fastapi.exceptions import HTTPException, RequestValidationError
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers import ContinuousBatchingConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, server

import lazuli
from _lazuli.serving.manager import PAGE_SIZE
from _lazuli.serving.runner import runner_for


class _Loader(model_manager.ModelLoader):
    """It is handed to the model's own process, and loads there."""

    def __init__(self, quantize: str | None, **options: Any) -> None:
        super().__init__(device="cpu", **options)
        self._quantize = quantize

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        model, processor = super().load_model_and_processor(*args, **kwargs)
        if self._quantize:
            lazuli.quantize(model, self._quantize)
        model.to("lazuli")
        if hasattr(model, "generate"):
            model.generate = functools.partial(model.generate, custom_generate=lazuli.generate)
        model_manager.CBGenerateRunner = runner_for
        return model, processor


# The handlers take a request apart unchecked. What fails in the model comes as a RuntimeError.
_MALFORMED = (LookupError, TypeError, AttributeError, OverflowError, TemplateError)


def _refusal(_: object, error: Exception) -> JSONResponse:
    """In OpenAI's form, since its clients show no other."""
    status, message = 400, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        message = "The request is malformed: it must be a JSON object."
    elif isinstance(error, _MALFORMED):
        what = f"it has no {error}" if isinstance(error, KeyError) else error
        message = f"The request is malformed: {what}."
    elif not isinstance(error, ValueError):
        status = 500
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind}}, status_code=status)


class _Server(Serve):
    def __init__(self, quantize: str | None, loading: dict[str, Any], **options: Any) -> None:
        self._loader = _Loader(quantize, **loading)
        super().__init__(continuous_batching=True, **loading, **options)

    def run(self) -> None:
        self.loader, build = self._loader, server.build_server
        self.generation_state.cb_config = ContinuousBatchingConfig(page_size=PAGE_SIZE)

        def build_server(*args: Any, **kwargs: Any) -> Any:
            app = build(*args, **kwargs)
            for kind in (
                *_MALFORMED,
                ValueError,
                RuntimeError,
                HTTPException,
                RequestValidationError,
            ):
                app.add_exception_handler(kind, _refusal)
            return app

        with mock.patch.object(server, "build_server", build_server):
            super().run()


def serve(
    model: str, quantize: str | None, dtype: str, trust_remote_code: bool, **options: Any
) -> None:
    loading = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    _Server(quantize, loading, force_model=model, **options)
