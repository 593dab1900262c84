import pytest

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.system.errors import SetupError

REFUSAL = "is in the GGUF format.*--quantization int4"


@pytest.mark.parametrize("name", ["./a.gguf", "some/model/a.GGUF", "some/model:Q4_0", "some/model:UD-IQ2_XXS"])
def test_a_gguf_file_or_quantization_type_is_refused_by_its_name(name):
    with pytest.raises(SetupError, match=REFUSAL):
        open_checkpoint(name, weights=False)


def test_a_folder_is_refused_only_if_gguf_is_all_the_weights_that_it_has(tmp_path):
    (tmp_path / "a.Q4_0.gguf").touch()
    with pytest.raises(SetupError, match=REFUSAL):
        open_checkpoint(str(tmp_path), weights=False)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SetupError, match=REFUSAL):
        open_checkpoint(str(tmp_path), weights=False)
    (tmp_path / "model.safetensors").touch()
    assert open_checkpoint(str(tmp_path), weights=False).folder == tmp_path
