"""Times one OpenEngine Generate call."""

import time
import uuid

import grpc

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.bench.client import Timing
from mlxserve.protocol.errors import ServeError


def connect(port: int) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


async def generate(channel: grpc.aio.Channel, prompt: str, max_tokens: int) -> Timing:
    """Time the gRPC equivalent of `Client.complete`."""
    call = channel.unary_stream(
        "/openengine.v1.Inference/Generate",
        pb.GenerateRequest.SerializeToString,
        pb.GenerateResponse.FromString,
    )
    request = pb.GenerateRequest(
        request_id=uuid.uuid4().hex,
        prompt=prompt,
        sampling=pb.SamplingParams(temperature=0),
        stopping=pb.StoppingOptions(max_tokens=max_tokens, ignore_eos=True),
        kv=pb.KvOptions(cache_salt=uuid.uuid4().hex),
    )
    sent_at, arrivals = time.perf_counter(), []
    try:
        async for response in call(request):
            arrivals.append(time.perf_counter())
            if response.HasField("error"):
                raise ServeError(f"the server failed in mid-stream: {response.error.message}")
    except grpc.aio.AioRpcError as error:
        raise ServeError(f"the server answered {error.code().name}: {error.details()}") from None
    counts = response.usage.prompt_tokens, response.usage.completion_tokens
    return Timing(sent_at, arrivals[0], arrivals[-1], *counts)
