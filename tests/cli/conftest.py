import pytest

from paattack_plugin.cli import main
from tests import tiny


@pytest.fixture
def paattack(capsys):
    """Runs the command in this process, and returns its status, output and error lines."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        output, errors = capsys.readouterr()
        return status, output, errors

    return run


@pytest.fixture(scope="session")
def guidance(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("guidance"), [f"{index}.png" for index in range(70)], seed=9)


@pytest.fixture(scope="session")
def prototype_file(tmp_path_factory, guidance, llava_name):
    path = tmp_path_factory.mktemp("prototypes") / "p.safetensors"
    assert main(["prototypes", str(guidance), "--model", llava_name, "--k", "3", "--out", str(path)]) == 0
    return path
