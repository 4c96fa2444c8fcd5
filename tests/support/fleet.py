"""A client of the OpenEngine contract, as strict about streams as a fleet's router is."""

import re
import uuid
from collections import Counter

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from mlxserve.api.dialects.openengine import openengine_pb2 as pb

METHODS = {
    method.name: method
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
MODALITIES = {"image": pb.MODALITY_IMAGE, "video": pb.MODALITY_VIDEO, "audio": pb.MODALITY_AUDIO}


def item(kind, content=None, **fields):
    """A media item of a Generate request."""
    return {"modality": MODALITIES[kind], "raw_bytes": content, **fields}


class Fleet:
    """A gRPC client of one server, standing in for a fleet's router."""

    def __init__(self, server, options=()):
        self.server = server
        self.address = re.search(r"gRPC is on (\S+)", server.log)[1]
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        self.channel = grpc.insecure_channel(self.address, options)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.channel.close()

    def call(self, name, metadata=(), **fields):
        method = METHODS[name]
        request, response = map(GetMessageClass, (method.input_type, method.output_type))
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{method.containing_service.full_name}/{name}"
        stub = kind(path, request.SerializeToString, response.FromString)
        return stub(request(**fields), metadata=metadata, timeout=120)

    def start(self, model, prompt="Hello", metadata=(), **fields):
        """Start a Generate stream: greedy and four tokens long, unless the fields say otherwise."""
        given = {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
        usual = {
            "request_id": uuid.uuid4().hex,
            "sampling": {"temperature": 0},
            "stopping": {"max_tokens": 4, "ignore_eos": True},
        }
        return self.call("Generate", metadata, model=model, **usual | given | fields)

    def endless(self, model, **fields):
        """Start a stream that runs until it is cancelled, and wait until it is accepted."""
        stream = self.start(model, stopping={"ignore_eos": True}, **fields)
        stream.initial_metadata()
        return stream

    def generate(self, *arguments, **fields):
        outputs = fields.get("sampling", {}).get("num_sequences", 1)
        return Reply(self.start(*arguments, **fields), outputs, fields.get("response", {}))

    def load(self):
        return self.call("GetLoad")


class Reply:
    """A whole Generate stream, checked against every rule of the contract."""

    def __init__(self, stream, outputs=1, asked=None):
        asked, responses = asked or {}, list(stream)
        assert stream.code() is grpc.StatusCode.OK
        self.outputs, self.texts = [[] for _ in range(outputs)], [""] * outputs
        self.finished, self.error, self.prompt = {}, None, None
        for response in responses:
            assert response.request_id and not self.error
            assert response.HasField("usage") == (response is responses[-1])
            self._take(response.WhichOneof("event"), response)
        assert self.error or sorted(self.finished) == list(range(outputs))
        assert (self.prompt is not None) == asked.get("return_prompt_logprobs", False)
        scored = Counter(token.HasField("logprob") for output in self.outputs for token in output)
        assert not scored[not asked.get("return_output_logprobs", False)]
        self.usage = usage = responses[-1].usage
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        self.tokens, self.text = [token.token_id for token in self.outputs[0]], self.texts[0]

    def _take(self, kind, response):
        assert kind in ("prompt", "token", "finished", "error")
        event = getattr(response, kind)
        if kind in ("token", "finished"):
            assert event.HasField("output_index") and event.output_index not in self.finished
        if kind == "token":
            self.outputs[event.output_index] += event.tokens
            self.texts[event.output_index] += event.text
        elif kind == "finished":
            assert event.reason != pb.FINISH_REASON_UNSPECIFIED
            matched = event.stop_match.WhichOneof("match") is not None
            assert matched == (event.reason == pb.FINISH_REASON_STOP)
            self.finished[event.output_index] = event
        elif kind == "prompt":
            assert self.prompt is None and not event.tokens[0].HasField("logprob")
            self.prompt = event.tokens
        else:
            self.error = event


def refusal(call, *arguments, **fields):
    """The status name and message of a call that fails before its first event."""
    with pytest.raises(grpc.RpcError) as caught:
        next(call(*arguments, **fields))
    return caught.value.code().name, caught.value.details()
