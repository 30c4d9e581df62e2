"""The scripted backend's tokenizer: token N is the word `wN`."""

from tokenizers import Tokenizer, models, pre_tokenizers


def write_tokenizer(folder):
    """Write it under the scripted model's name, which a command that runs in `folder` takes for a path."""
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(2000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "scripted").mkdir(exist_ok=True)
    tokenizer.save(str(folder / "scripted/tokenizer.json"))
    return folder / "scripted"
