"""Loading a tokenizer from a folder or the hub."""

import pytest
from huggingface_hub import snapshot_download

from extproc.prompts.errors import LoadError
from extproc.tokenization.files import load_tokenizer
from tests.support import RECORDINGS, SMOL


def test_a_copy_from_an_earlier_download_serves_while_the_hub_fails(smol, monkeypatch):
    def failing(name, local_files_only=False, **more):
        if not local_files_only:
            raise OSError("404")
        return snapshot_download(name, local_files_only=True, **more)

    monkeypatch.setattr("huggingface_hub.snapshot_download", failing)
    assert load_tokenizer(SMOL).encoder.encode("tide").tolist() == smol.encoder.encode("tide").tolist()
    with pytest.raises(LoadError, match=r"the hub did not give it \(404\)"):
        load_tokenizer("never/downloaded")


def test_load_errors_name_their_cause(tmp_path):
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(LoadError, match="no folder"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(LoadError, match="line 2"):
        load_tokenizer(str(RECORDINGS / "tiny-bos"), "\n{% if %}")


def test_the_file_as_written_is_another_tokenizer_only_for_some_models(smol):
    text = "Pier\n\n    12"
    as_written = load_tokenizer(smol.name, as_written=True)
    assert as_written.encoder.encode(text).tolist() != smol.encoder.encode(text).tolist()
    assert (smol.differs_from_file, as_written.differs_from_file) == (True, False)
    assert not load_tokenizer(str(RECORDINGS / "tiny-bos")).differs_from_file
