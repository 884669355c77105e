"""An editor, which reads Oxide's source and runs none of it, knows the public names."""

import importlib
import sys

import pytest

jedi = pytest.importorskip("jedi")

IMPORTS = "import oxide.kernels as ok\nimport oxide.lang as ox\nimport oxide.runtime as rt\n"
KERNEL = "@ox.kernel\ndef k(x: ox.Array, out: ox.Disjoint[ox.f32]):\n    "


@pytest.fixture(scope="module")
def editing(tmp_path_factory):
    """Gives jedi's view of a script, with the cursor at its end."""
    folder = tmp_path_factory.mktemp("editor")
    project = jedi.Project(folder, sys_path=sys.path)
    environment = jedi.InterpreterEnvironment()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jedi.settings, "cache_directory", str(folder))
        yield lambda code: jedi.Script(IMPORTS + code, project=project, environment=environment)


@pytest.mark.parametrize(
    ("alias", "module"), [("ox", "lang"), ("rt", "runtime"), ("ok", "kernels")]
)
def test_every_public_name_is_offered(editing, alias, module):
    offered = {completion.name for completion in editing(f"{alias}.").complete()}
    assert set(importlib.import_module(f"oxide.{module}").__all__) <= offered


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("ox.thread_idx.", "x y z"),
        ("ox.block.", "rank sync reduce exclusive_scan"),
        ("ox.warp.tile(8).", "rank shuffle_xor ballot"),
        ("ox.atomic.", "add compare_exchange"),
        ("ox.tma.", "load store wait"),
        ("ox.random.Philox(1, 2).", "bits uniform normal"),
        ("ox.Tiles(2, (64, 64), ox.f16)[0].", "band nbytes"),
        (f"{KERNEL}x.", "shape dtype reshape"),
        (f"{KERNEL}out.", "shape chunk"),
        (f"{KERNEL}pass\nk.", "over configure compile specializations"),
        ("rt.zeros(4).", "to_numpy device"),
    ],
)
def test_members_are_offered(editing, code, names):
    assert set(names.split()) <= {completion.name for completion in editing(code).complete()}


@pytest.mark.parametrize(
    ("call", "parameter"),
    [("ox.shared(", "dtype"), ("ox.warp.shuffle(", "lane"), ("ok.matmul(", "epilogue")],
)
def test_a_call_shows_its_parameters_and_docstring(editing, call, parameter):
    (signature,) = editing(call).get_signatures()
    assert parameter in [shown.name for shown in signature.params]
    assert signature.docstring(raw=True)
