"""Lists what mlxserve declares: its command line, settings, routes and gRPC contract.

Run as a script on a release, it prints all four as a Python literal. The tests call the
two functions at the top on today's code too.
"""

import argparse


def command_line(parser, command=()):
    """Every command, flag and choice, and how many positional arguments fit, as a set of tuples."""
    facts, counts = {(*command, "exists")}, {0}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                facts |= command_line(subparser, (*command, name))
        elif not action.option_strings:
            own = {"?": [0, 1], "*": [0, 1, 2], "+": [1, 2]}.get(action.nargs, [1])
            counts = {count + more for count in counts for more in own}
            facts |= {(*command, "choice", choice) for choice in action.choices or ()}
        for name in action.option_strings:
            usage = f"{type(action).__name__}, nargs={action.nargs}, required={action.required}"
            facts.add((*command, name, usage, f"default={action.default!r}"))
            facts |= {(*command, name, "choice", choice) for choice in action.choices or ()}
    return facts | {(*command, "positional arguments", count) for count in counts}


def grpc_contract(file):
    """Every method, field and enum value of a proto file, as it is on the wire."""
    facts = {
        (method.full_name, method.input_type.full_name, method.output_type.full_name, streams)
        for service in file.services_by_name.values()
        for method in service.methods
        for streams in [(method.client_streaming, method.server_streaming)]
    }
    messages, enums = list(file.message_types_by_name.values()), [*file.enum_types_by_name.values()]
    for message in messages:
        messages += message.nested_types
        enums += message.enum_types
        for field in message.fields:
            kind = field.message_type or field.enum_type
            kind = kind.full_name if kind else field.type
            facts.add((field.full_name, field.number, kind, field.is_repeated, field.has_presence))
    return facts | {(enum.full_name, one.name, one.number) for enum in enums for one in enum.values}


def _print_the_release():
    """These imports are the releases' modules, and stay as they are when today's move."""
    from mlxserve.api.openengine.openengine_pb2 import DESCRIPTOR
    from mlxserve.cli.arguments import build_parser
    from mlxserve.core.settings import OPTIONS, Settings, flag_name, variable_name
    from tests.core.test_config import EXAMPLES

    from mlxserve.api.app import ROUTES

    settings = {}
    for name, option in OPTIONS.items():
        text, value = EXAMPLES[name]
        switch = [flag_name(name if value else f"no_{name}")]
        settings[name] = {
            "flags": [flag_name(name), text] if option.metavar else switch,
            "variable": variable_name(name),
            "text": text,
            "value": value,
            "default": getattr(Settings(), name),
            "per_model": option.per_model,
        }
    declared = {
        "command_line": command_line(build_parser()),
        "grpc": grpc_contract(DESCRIPTOR),
        "routes": [(method, path) for method, path, _ in ROUTES],
        "settings": settings,
    }
    print(declared)


if __name__ == "__main__":
    _print_the_release()
