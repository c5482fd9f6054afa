"""From a body to its prompt, without a server."""

import json
from functools import cache

import msgspec

from gateway.admission.decoding import decode
from gateway.api.chat.request import ChatRequest
from gateway.api.messages.request import MessagesRequest
from gateway.api.responses.request import ResponsesRequest
from gateway.conversation.turns import Defaults
from gateway.prompt.v4 import V4Template, V41Template
from gateway.prompt.v32 import V32Template

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
REQUESTS = {CHAT: ChatRequest, MESSAGES: MessagesRequest, RESPONSES: ResponsesRequest}
TEMPLATES = {template.name: template for template in (V32Template(), V4Template(), V41Template())}


@cache
def _decoder(path):
    return msgspec.json.Decoder(REQUESTS[path]).decode


def request(path, body):
    return decode(_decoder(path), body if isinstance(body, bytes) else json.dumps(body).encode())


def read(path, body, thinking=True):
    return request(path, body).conversation(Defaults(thinking))


def render(dialect, path, body):
    template = TEMPLATES[dialect]
    return template.render(read(path, body, template.default_thinking))
