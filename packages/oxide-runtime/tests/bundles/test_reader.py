"""Whatever is wrong with a file, loading it gives a `BundleError` that says what."""

import contextlib
import hashlib
import json
import random
import struct
import sys
import tracemalloc
import types

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.abi.fault_record import RECORD
from oxide.runtime.bundles import container
from oxide.runtime.bundles.manifest import MAX_MANIFEST_BYTES, read_bundle
from oxide.runtime.commands import ParameterBuffer
from oxide.runtime.faults import fault_exception
from oxide.runtime.host import compile_shape_guards, geometry_over
from oxide.runtime.launching.expressions import OPERATIONS
from oxide.runtime.launching.packing import Packer, geometry_bytes

SAXPY, LOOKUP, SWAP = (f"kernels.{at}" for at in range(3))
FAST = "signatures.0.variants.0"
WITH_TMA = f"{SWAP}.signatures.0.variants.2"


def sealed(body, version=1):
    header = struct.pack("<II", version, 48 + len(body)) + hashlib.sha256(body).digest()
    return b"\x89OXK\r\n\x1a\n" + header + body


def setting(path, value):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))

    def change(node):
        for key in parents:
            node = node[key]
        node[last] = value

    return change


def nested(depth):
    return ["none"] if depth == 0 else ["tuple", [nested(depth - 1)]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated, with only 0 bytes"),
        (lambda data: data[:-1], r"truncated, with [\d,]+ of its [\d,]+ bytes"),
        (lambda data: data + b"\n", "goes on beyond its"),
        (lambda data: data[:-1] + b"\xff", "the checksum does not match"),
        (lambda data: data.replace(b"\r\n", b"\n"), "not an Oxide bundle"),
        (lambda data: b"version https://git-lfs", "not an Oxide bundle"),
        (lambda data: sealed(data[48:], version=3), "version 3, .* up to version 2; install a"),
        (lambda data: sealed(data[48:-1]), "section 'arrays/0' is cut short"),
        (lambda data: sealed(data[48:] * 2), "section 'manifest' is cut short or repeated"),
        (lambda data: sealed(data[48:] + b"\0"), "no section starts at byte"),
        (lambda data: sealed(b""), "manifest is missing"),
        (lambda data: container.pack({"manifest": b"[" * 10**5}), "is not JSON"),
        (lambda data: container.pack({"manifest": b"9" * 10**5}), "is not JSON"),
        (lambda data: container.pack({"manifest": b"[]"}), "manifest must be an object"),
        (lambda data: container.pack({"manifest": bytes(MAX_MANIFEST_BYTES + 1)}), "the limit is"),
        (lambda data: container.pack({str(n): b"" for n in range(2**16 + 1)}), "65,536 sections"),
    ],
)
def test_a_damaged_file(version_1, tmp_path, damage, message):
    path = tmp_path / "ops.oxk"
    path.write_bytes(damage(version_1.read_bytes()))
    with pytest.raises(rt.BundleError, match=rf"cannot load .*ops\.oxk: .*{message}"):
        rt.load(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        rt.load(tmp_path / "ops.oxk")


@pytest.mark.parametrize(
    ("stated", "message"),
    [(2**32 - 1, "the limit is 268,435,456"), (100, "goes on beyond its 100")],
)
def test_a_huge_file_is_not_read(tmp_path, stated, message):
    with open(tmp_path / "ops.oxk", "wb") as file:
        file.write(sealed(b"")[:12] + struct.pack("<I", stated))
        file.truncate(container.MAX_BYTES + 1)
    tracemalloc.start()
    try:
        with pytest.raises(rt.BundleError, match=message):
            rt.load(tmp_path / "ops.oxk")
        assert tracemalloc.get_traced_memory()[1] < container.MAX_BYTES / 10
    finally:
        tracemalloc.stop()


def test_every_cut_and_every_changed_bit_is_found(version_1):
    data, rng = version_1.read_bytes(), random.Random(0)
    for at in [*range(64), *rng.sample(range(len(data)), 100)]:
        changed = (data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for bit in range(8))
        for damaged in (data[:at], *changed):
            with pytest.raises(rt.BundleError):
                rt.Bundle(damaged)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (f"{LOOKUP}.name", "saxpy", "must have different names"),
        (f"{SAXPY}.block", [32, 0, 1], r"block\[1\] must be an integer from 1 to 1024"),
        (f"{SAXPY}.parameters.0.name", "x", "duplicate parameter name"),
        (f"{SAXPY}.parameters.0.name", "", "must be an identifier"),
        (f"{SAXPY}.parameters.0.form", "many", "must be one of any, array"),
        (f"{SAXPY}.parameters.1.type", "object", "must name a type of number"),
        (f"{SAXPY}.parameters.1.type", ["struct", [["a", "int8", 9]], 1, False], "not a dtype"),
        (f"{LOOKUP}.parameters.3.default", nested(200), "nested too deeply"),
        (f"{LOOKUP}.parameters.3.default", ["number", "float32", "00"], "must hold one f32"),
        (f"{SAXPY}.signatures.0.arguments.1.2", 2, "must be the signature's arrays and numbers"),
        (f"{SAXPY}.{FAST}.code", "../ops.so", "must name a section"),
        (f"{SAXPY}.{FAST}.format", "object", "suit its target"),
        (f"{SAXPY}.{FAST}.symbol", "oxide_saxpy\0", "must be an identifier"),
        (f"{SAXPY}.{FAST}.params.1.ndim", 10**9, "from 0 to 64"),
        (f"{SAXPY}.{FAST}.params.1.unit_axis", 1, "from 0 to 0"),
        (f"{SAXPY}.{FAST}.slots.1.1", 12, "must be those of the parameters"),
        (f"{SAXPY}.{FAST}.sites.0.message", "{0.__class__}", "a field has a name"),
        (f"{SAXPY}.{FAST}.sites.0.message", "{:{}}", "a field has a name"),
        (f"{SAXPY}.{FAST}.sites.0.message", "{:999999999999}", "over 4 digits"),
        (f"{SAXPY}.{FAST}.sites.0.message", "{} {} {}", "cannot format its values"),
        (f"{SAXPY}.{FAST}.sites.0.exception.bases", ["exec"], "must be one of"),
        (f"{SAXPY}.{FAST}.sites.0.exception.bases", ["OSError"] * 2, "not an exception class"),
        (f"{SAXPY}.{FAST}.sites.0.arguments", [[None, ["reported", 1, 3, "", True]]], "1 to 2"),
        (f"{LOOKUP}.{FAST}.print_log.position", 0, "an array of 64-bit words"),
        (f"{LOOKUP}.{FAST}.print_log.formats.0.template", "{[0]}", "a field has a name"),
        (f"{LOOKUP}.{FAST}.params.3.written", True, "and then the stored arrays"),
        (f"{LOOKUP}.{FAST}.arrays", [], "and then the stored arrays"),
        (f"{WITH_TMA}.tensor_maps.0.source", "0 or print()", "source must be an integer"),
        (f"{WITH_TMA}.tensor_maps.0.source", False, "source must be an integer"),
        (f"{WITH_TMA}.tensor_maps.0.axes", [0, 2], "from 0 to 1"),
        ("arrays.0.shape", [9], "does not describe the 16 bytes"),
    ],
)
def test_a_wrong_manifest_with_a_good_checksum(edited, path, value, message):
    with pytest.raises(rt.BundleError, match=message):
        rt.Bundle(edited(setting(path, value)))


BLEND, COARSENED = "kernels.0.signatures.0", "kernels.0.signatures.0.variants.2"
ONE = ["f64", "0x1p0"]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("contract.tiling.tile", [0, 1, 1], "from 1 to 1024"),
        ("contract.tiling.block", [1024, 2, 1], "too many threads"),
        ("contract.tiling", None, "dtype must be one of float32"),
        ("hidden", [], "has 0 items"),
        ("hidden.1.value", ["grid", 0, 1], "must be the logical geometry's"),
        ("hidden.0.dtype", "bool", "must give a bool"),
        ("hidden.0.value", ["grid", 0, 0], "must be one of value"),
        ("hidden.0.value", ["print", ONE], "must be one of value"),
        ("hidden.0.value", ["f64", "1 or print()"], "in hexadecimal"),
        ("hidden.0.value", ["f64", "0x1p9999"], "in hexadecimal"),
        ("hidden.0.value", ["float", ["i64", 2**63]], "must be an integer"),
        ("hidden.0.value", ["add", ONE], "has 2 items"),
        ("hidden.0.value", ["add", ONE, ["value", 3, 0]], "wrong types"),
        ("hidden.0.value", ["select", ["bool", 1], ONE, ["i64", 1]], "wrong types"),
        ("hidden.0.value", ["value", 0, 0], "has no value"),
        ("hidden.0.value", ["float", ["length", 0, 1]], "from 0 to 0"),
        ("shape_guards.0.terms.0.0", ["length", 4, 0], "from 0 to 3"),
        ("shape_guards.0.terms.0.0", ["stride", 2, 0], "has no stride"),
        ("shape_guards.0.terms.0.0", ["value", 2, 0], "must be an integer"),
        ("shape_guards.0.terms.0.1", "1 or print()", "must be an integer"),
    ],
)
def test_a_wrong_coarsened_variant(edited, version_2, path, value, message):
    with pytest.raises(rt.BundleError, match=message):
        rt.Bundle(edited(setting(f"{COARSENED}.{path}", value), version_2))


def test_a_signature_has_code_that_assumes_nothing(edited, version_2):
    def only_coarsened(manifest):
        signature = manifest["kernels"][0]["signatures"][0]
        signature["variants"] = signature["variants"][2:3]

    guarded = setting(f"{BLEND}.variants.0.shape_guards", [{"terms": [], "constant": -1}])
    for change, message in [(only_coarsened, "is not coarsened"), (guarded, "but no tiling")]:
        with pytest.raises(rt.BundleError, match=message):
            rt.Bundle(edited(change, version_2))


def paths(node, prefix=""):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield f"{prefix}{key}", child
        if isinstance(child, dict | list):
            yield from paths(child, f"{prefix}{key}.")


JUNK = [None, True, -1, 0, 1, 2**70, 0.5, float("nan"), "", "{", "\0", "\ud800", [], {}, [[]], [0]]


def test_fuzzing_the_manifest(version_1):
    """Each value gives way to junk, and to others of the file. What still loads must be usable."""
    sections, rng = container.unpack(version_1.read_bytes()), random.Random(0)
    whole = json.loads(sections["manifest"])
    values = [value for _, value in paths(whole)]
    x, record, outcomes = np.ones(4, np.float32), np.zeros((), RECORD), []
    for kernel in whole["kernels"]:
        signature = kernel["signatures"][0]
        signature["variants"] = [variant := signature["variants"][2]]
        variant["sites"] = variant["sites"][:2]
        manifest = whole | {"kernels": [kernel]}
        kept = {name: sections[name] for name in (variant["code"], "arrays/0")}
        for path, original in list(paths(manifest)):
            for value in (*rng.sample(JUNK, 3), *json.loads(json.dumps(rng.sample(values, 2)))):
                setting(path, value)(manifest)
                data = container.pack(kept | {"manifest": json.dumps(manifest).encode()})
                setting(path, original)(manifest)
                try:
                    (loaded,) = (bundle := rt.Bundle(data))
                except rt.BundleError:
                    outcomes.append("refused")
                    continue
                outcomes.append("loaded")
                assert bundle[loaded].signatures
                with contextlib.suppress(TypeError):
                    bundle[loaded].describe_call((2.0, x, x), {})
                for site in bundle[loaded]._stored.signatures[0].variants[0].image.sites:
                    assert "thread (0, 0, 0)" in str(fault_exception("k", [site], record))
    assert outcomes.count("refused") > 1000
    assert outcomes.count("loaded") > 100


def test_fuzzing_a_coarsened_variant(version_2):
    """What still loads must test its guards and compute its hidden parameters, or refuse a call."""
    sections, rng = container.unpack(version_2.read_bytes()), random.Random(0)
    manifest = json.loads(sections["manifest"])
    del manifest["kernels"][1:]
    variants = manifest["kernels"][0]["signatures"][0]["variants"]
    variants[:] = [each | {"sites": []} for each in variants[1:3]]
    kept = {each["code"]: b"" for each in variants}
    new = ("hidden", "shape_guards", "any_size", "contract.tiling")
    found = [(path, value) for path, value in paths(variants[1]) if path.startswith(new)]
    x, outcomes = rt.view(np.ones(4, np.float32)), []
    for path, original in found:
        others = json.loads(json.dumps([value for _, value in rng.sample(found, 9)]))
        for value in (*rng.sample(JUNK, 3), *others, rng.choice([*OPERATIONS])):
            setting(path, value)(variants[1])
            data = container.pack(kept | {"manifest": json.dumps(manifest).encode()})
            setting(path, original)(variants[1])
            try:
                variant = read_bundle(data)[0].signatures[0].variants[1]
            except rt.BundleError:
                outcomes.append("refused")
                continue
            outcomes.append("loaded")
            leaves, geometry = [x, x, 0.0, -1], geometry_over(4, None, None)
            assert compile_shape_guards(variant.shape_guards, True)(leaves, geometry) in (0, 1)
            packer = Packer(variant.image, 0)
            packer.pack(ParameterBuffer(packer.slots), [0], leaves, geometry_bytes(geometry))
    assert outcomes.count("refused") > 500
    assert outcomes.count("loaded") > 50


def exception_named(edited, module, name):
    named = {"module": module, "name": name, "bases": ["ValueError"]}
    data = edited(setting(f"{SAXPY}.{FAST}.sites.0.exception", named))
    return read_bundle(data)[0].signatures[0].variants[0].image.sites[0].exception


def test_an_exception_is_not_imported(edited, tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("class Failure(ValueError): pass")
    monkeypatch.syspath_prepend(tmp_path)
    cls = exception_named(edited, "unloaded", "Failure")
    assert (cls.__name__, cls.__bases__) == ("Failure", (ValueError,))
    assert "unloaded" not in sys.modules


def test_only_an_exception_class_is_taken_from_a_module(edited, monkeypatch):
    module, calls = types.ModuleType("loaded"), []
    module.__getattr__, module.function = calls.append, lambda *args: calls.append(args)
    module.Failure, module.Plain = type("Failure", (ValueError,), {}), type("Plain", (), {})
    module.Plain.Inner, module.Other = module.Failure, KeyError
    monkeypatch.setitem(sys.modules, "loaded", module)
    for name in ("Failure", "Plain.Inner"):
        assert exception_named(edited, "loaded", name) is module.Failure
    for name in ("function", "Plain", "Other", "lazy"):
        cls = exception_named(edited, "loaded", name)
        assert (cls.__name__, cls.__bases__) == (name, (ValueError,))
    assert not calls
