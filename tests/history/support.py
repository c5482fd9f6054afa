import json

from gateway.admission.sampling import SamplingFields
from gateway.api.chat.request import ChatRequest
from gateway.api.messages.request import MessagesRequest
from gateway.api.responses.request import ResponsesRequest
from gateway.conversation.turns import Defaults
from gateway.errors import RequestError
from gateway.history.cache import HistoryCache
from gateway.observe.record import Record
from gateway.preprocess.parse import parse
from gateway.preprocess.preprocessor import Preprocessor
from gateway.preprocess.render import render
from gateway.preprocess.resume import remember, resume
from gateway.preprocess.tokenize import tokenize
from gateway.prompt.template import load_template
from gateway.tokens.shadow import Shadow
from loadtest.v4_folder import v4_folder
from scheduler_bridge.model_files import ModelFiles

FILES = ModelFiles(v4_folder("v41"))  # its tokenizer has every dialect's tokens
KINDS = {
    "/v1/chat/completions": ChatRequest,
    "/v1/messages": MessagesRequest,
    "/v1/responses": ResponsesRequest,
}
NO_SHADOW = Shadow(0, lambda kind, matched: None)


class Gateway:
    """The way from a body to ids, with a history cache of its own."""

    def __init__(self, encoder, dialect="v4", max_bytes=2**26, shadow=NO_SHADOW):
        self.history = HistoryCache(max_bytes)
        self.template = load_template(FILES, dialect)
        self._preprocessor = Preprocessor(
            self.template, Defaults(thinking=True), encoder, self.history, shadow
        )
        self.record = None

    async def send(self, body, path="/v1/chat/completions", owner="a", limit=2**20):
        """All that the rest of the gateway learns from a body."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.record = Record("test")
        try:
            model, kind = self._preprocessor, KINDS[path]
            parsed = await parse(model, kind, data, resume(model, kind, data, owner))
            got = await tokenize(model, render(model, parsed), self.record, limit)
            remember(model, got, self.record)
            ending = got.notes.ending
            options = (
                got.setup,
                [getattr(got.request.sampling(), name) for name in SamplingFields.__struct_fields__],
                got.request.stream,
                ending.in_reasoning,
                ending.in_block,
            )
            options += (got.notes.continue_final,)
        except RequestError as error:
            return type(error), str(error)
        return got.ids.tolist(), options
