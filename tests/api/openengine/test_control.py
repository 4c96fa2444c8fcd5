"""Discovery, health, the key, and what goes wrong after a request has been accepted."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from tests.support import checkpoints
from tests.support.fleet import Fleet, Reply, refusal
from tests.support.server import Server, eventually, mlxserve

READY, NOT_READY = pb.HEALTH_STATE_READY, pb.HEALTH_STATE_NOT_READY
KEY = [("authorization", "Bearer secret")]


@pytest.fixture(scope="module")
def alone(models):
    """A client of a server that has one model, and runs one sequence at a time."""
    flags = "--grpc-port", 0, "--max-batch", 1, "--client-timeout", 1
    with Server("-m", models / "llama", *flags) as server, Fleet(server) as client:
        eventually(lambda: client.call("Health").state == READY)
        yield client


def checks(response):
    return {check.name: check.state for check in response.checks}


def test_the_stubs_are_those_of_the_proto(tmp_path):
    root, name = Path(__file__).parents[3], pb.DESCRIPTOR.name
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'set'}", name]
    subprocess.run(command, cwd=root, check=True)
    (compiled,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for field in (field for message in compiled.message_type for field in message.field):
        field.ClearField("json_name")
    assert compiled == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)


def test_reflection_describes_the_services(fleet):
    database = ProtoReflectionDescriptorDatabase(fleet.channel)
    assert {"openengine.v1.Inference", "grpc.health.v1.Health"} < set(database.get_services())
    assert len(DescriptorPool(database).FindServiceByName("openengine.v1.Control").methods) == 10


def test_discovery(fleet):
    info = fleet.call("GetServerInfo")
    assert (info.schema_revision, info.minimum_client_revision) == (1, 1)
    assert info.schema_release == "768a93c7b44e40f28c692ad0b471a8f2"
    assert info.engine_role == pb.ENGINE_ROLE_AGGREGATED and "llama" in info.supported_models
    assert info.kv_connector.HasField("enabled") and not info.kv_connector.enabled
    load = fleet.call("GetLoad", include_per_rank=True)
    assert load.instance_id == info.instance_id and len(load.ranks) == 1

    model = fleet.call("GetModelInfo", model="llama")
    assert (model.served_model_name, model.max_context_length) == ("llama", checkpoints.CONTEXT)
    assert model.supports_token_ids_input and not model.supports_multimodal
    assert model.HasField("supports_lora") and not model.supports_lora
    assert list(model.extra["trtllm_supported_modalities"]) == []
    seeing = fleet.call("GetModelInfo", model="gemma4-vl").extra["trtllm_supported_modalities"]
    assert list(seeing) == ["image", "video", "audio"]


def test_what_is_not_offered_has_the_contracts_status(fleet):
    for name in ("LoadLora", "UnloadLora", "ListLoras"):
        assert refusal(fleet.call, name)[0] == "FAILED_PRECONDITION"
    assert not fleet.call("GetKvEventSources").sources
    assert refusal(fleet.call, "SubscribeKvEvents")[0] == "UNIMPLEMENTED"
    assert checks(fleet.call("Health", role=pb.ENGINE_ROLE_PREFILL))["role"] == NOT_READY


def test_the_only_model_is_the_default_and_has_no_other_name(alone):
    assert alone.call("GetModelInfo").served_model_name == "llama"
    assert alone.generate("").tokens == alone.generate("llama").tokens
    for name in ("GetModelInfo", "Health"):
        assert refusal(alone.call, name, model="other")[0] == "NOT_FOUND"


def test_health(alone):
    assert "inference_probe" not in checks(alone.call("Health"))
    before = alone.server.worker("llama")["generated_tokens"]
    names = "grpc", "scheduler", "model", "role", "inference_probe"
    assert checks(alone.call("Health", include_inference_probe=True)) == dict.fromkeys(names, READY)
    assert alone.server.worker("llama")["generated_tokens"] == before + 1
    standard = HealthStub(alone.channel)
    for service in ("", "inference", "liveness"):
        request = HealthCheckRequest(service=service)
        assert standard.Check(request).status == HealthCheckResponse.SERVING
    watching = standard.Watch(request)
    assert next(watching).status == HealthCheckResponse.SERVING
    watching.cancel()
    assert refusal(standard.Check, HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_a_higher_priority_is_admitted_first(alone):
    first, low = alone.endless("", request_id="first"), alone.endless("")
    high = alone.start("", metadata=[("openengine-priority", "5")])
    eventually(lambda: alone.load().queued_requests == 2)
    alone.call("Abort", request_id="first")
    assert len(Reply(high).tokens) == 4
    first.cancel(), low.cancel()


def test_a_reader_that_stalls_is_told_to_try_again(alone):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    asked = {"return_output_logprobs": True, "output_candidates": {"top_n": 20}}
    with Fleet(alone.server, small_window) as slow:
        stream = slow.endless("", response=asked)
        next(stream)
        eventually(lambda: alone.load().running_requests == 0)
        error = Reply(stream, asked=asked).error
    assert error.code == pb.ERROR_CODE_OVERLOADED and error.retryable


def test_a_worker_that_dies_is_one_error_event_and_then_ok(alone):
    stream = alone.endless("")
    next(stream)
    os.kill(alone.server.worker("llama")["pid"], signal.SIGKILL)
    error = Reply(stream).error
    assert error.code == pb.ERROR_CODE_INTERNAL and "signal 9" in error.message
    assert alone.generate("").tokens


def test_the_key_and_a_stalled_speech_worker(whisper):
    flags = "--grpc-port", 0, "--api-key", "secret", "--stall-timeout", 2
    with Server("-m", whisper, *flags) as server, Fleet(server) as fleet:
        server.http.headers.update(KEY)
        for metadata in ((), [("authorization", "Bearer wrong")]):
            assert refusal(fleet.call, "GetLoad", metadata)[0] == "UNAUTHENTICATED"
            assert refusal(fleet.start, "", metadata=metadata)[0] == "UNAUTHENTICATED"
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(fleet.channel).get_services()
        standard, request = HealthStub(fleet.channel), HealthCheckRequest(service="inference")
        eventually(lambda: standard.Check(request).status == HealthCheckResponse.SERVING)

        (model,) = server.models().values()
        os.kill(model["worker"]["pid"], signal.SIGSTOP)
        health = fleet.call("Health", KEY, include_inference_probe=True)
        assert health.state == checks(health)["inference_probe"] == NOT_READY
        assert fleet.call("Health", KEY, include_inference_probe=True).state == READY


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = mlxserve("serve", "--models-dir", tmp_path, "--port", 0, "--grpc-port", port)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert f"--grpc-port {port}" in result.stderr
