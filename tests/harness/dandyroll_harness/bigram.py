"""A language model that knows only which token follows which. It writes and re-scores real text in no time."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dandyroll_engine.contexts import is_keyed
from dandyroll_engine.detect import Reading, Scorer
from dandyroll_engine.detect.scorer import RIVALS
from dandyroll_engine.detect.tokens import Tokens, load_tokenizer
from dandyroll_engine.kernels.cpu import Draw, draw

_UNSEEN = -12.0


class Bigram(Scorer):
    name, window = "bigram", 4096

    def __init__(self, tokenizer, ids):
        self.tokenizer, self._codec = str(tokenizer), load_tokenizer(str(tokenizer))
        size = self._codec.size
        pairs, counts = np.unique(ids[:-1] * size + ids[1:], return_counts=True)
        order = np.lexsort((-counts, pairs // size))
        (firsts, seconds), counts = np.divmod(pairs[order], size), counts[order]
        ranks = np.arange(len(firsts)) - np.searchsorted(firsts, firsts)
        kept = ranks <= RIVALS
        self._followers, weights = np.tile(-1 - np.arange(RIVALS + 1), (size, 1)) % size, np.zeros((size, RIVALS + 1))
        self._followers[firsts[kept], ranks[kept]], weights[firsts[kept], ranks[kept]] = seconds[kept], counts[kept]
        weights[weights[:, 0] == 0, 0] = 1
        with np.errstate(divide="ignore"):
            self._logprobs = np.log(weights / weights.sum(axis=1, keepdims=True))

    def chat_tokens(self, messages):
        return None

    def plain_tokens(self, prompt):
        return self._codec.encode(prompt) or [0]

    def read_window(self, context, tokens):
        before = [context[-1], *tokens[:-1]]
        followers, logprobs = self._followers[before], self._logprobs[before]
        is_own = followers == np.array(tokens)[:, None]
        others = np.argsort(is_own, axis=1, kind="stable")[:, :RIVALS]
        own = np.where(is_own, logprobs, _UNSEEN).max(axis=1, initial=_UNSEEN)
        rivals, rival_logprobs = (
            np.take_along_axis(part, others, 1) for part in (followers, np.where(is_own, -np.inf, logprobs))
        )
        return Reading(own, rivals, rival_logprobs)

    def write(self, length, mark=None, key=0, *, seed=0, temperature=1.0):
        """Token ids. The opening is drawn by the seed, so one key gives many texts."""
        rng, size = np.random.default_rng(seed), len(self._followers)
        tokens = rng.choice(self._followers[:, 0], 4).tolist()
        while len(tokens) < length:
            logits, known = np.full((1, size), -np.inf, np.float32), self._logprobs[tokens[-1]] > -np.inf
            logits[0, self._followers[tokens[-1], known]] = self._logprobs[tokens[-1], known] / temperature
            output = np.array(tokens)
            keyed = mark and is_keyed(output[:0], output, mark.context_width, mark.dedup)
            context = output[-mark.context_width :] if keyed else None
            tokens.append(int(draw(logits, [Draw(seed, len(tokens), mark, key, context)])[0]))
        return tokens

    def text(self, *arguments, **options):
        return self._codec.decode(self.write(*arguments, **options)).strip()


def trained(folder, text, size):
    """A model of the text, with a tokenizer of `size` tokens that is saved in the folder."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    tokenizer.save(str(folder / "tokenizer.json"))
    return Bigram(folder, Tokens(text, str(folder)).ids)
