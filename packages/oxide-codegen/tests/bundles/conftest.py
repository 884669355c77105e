import pytest

import oxide.lang as ox
import oxide.runtime as rt


@pytest.fixture(scope="session")
def bundled(tmp_path_factory):
    """Builds one kernel or function for the default device, and loads it."""

    def build(kernel, *signatures, **options):
        path = tmp_path_factory.mktemp("bundle") / "ops.oxk"
        options.setdefault("targets", [rt.default_device().target])
        ox.build(path, {kernel: list(signatures)}, **options)
        (name,) = bundle = rt.load(path)
        return bundle[name]

    return build
