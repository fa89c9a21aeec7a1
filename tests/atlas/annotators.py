"""A tiny annotator that needs no download and no training, saved as a finished atlas holds it."""

import tempfile

import pyarrow as pa
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from chiscope.concepts.atlas.annotator import save_annotator
from chiscope.concepts.atlas.embedders import embed, load_embedder
from chiscope.concepts.atlas.network import Heads
from chiscope.concepts.atlas.stored import CONTENT, MANIFEST, OUTPUTS
from chiscope.configs.bundled import calibration_texts
from chiscope.store.checkpoints import find_model
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint
from tests import tiny

WIDTH = 256


def save_encoder(folder, texts, seed=0):
    """A real BERT that gives about the mean of a random vector for each of the texts' words."""
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    trainer = words.model.get_trainer()
    trainer.special_tokens, trainer.show_progress = ["[PAD]", "[UNK]"], False
    words.train_from_iterator(texts, trainer)
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(seed)
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=words.get_vocab_size(), num_hidden_layers=1, **sizes)
    )
    model.embeddings.word_embeddings.weight.data *= 50
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]"
    ).save_pretrained(folder)
    return str(folder)


def save_tiny_annotator(output, concepts=None, *, chunk_tokens=24, seed=0):
    """`concepts` maps names to descriptions. One fires on chunks that use its description's words.

    By default there are 48, made of the words of `tiny.texts`. Two tone labels follow them.
    """
    described = tiny.texts(48, seed, (6, 10))
    concepts = concepts or {f"concept {i}": text for i, text in enumerate(described)}
    rows = [(name, text, ["Q Science"], CONTENT) for name, text in concepts.items()]
    rows += [(f"tone: {tone}", "", ["Tone"], "tone") for tone in ("formal", "casual")]
    rows = [dict(zip(OUTPUTS.names, (i, *row), strict=True)) for i, row in enumerate(rows)]
    folder, identity = Folder(output), fingerprint(rows, chunk_tokens, seed)
    with tempfile.TemporaryDirectory() as scratch:
        save_encoder(scratch, [*calibration_texts(), *concepts.values()], seed)
        encoder = load_embedder(find_model(scratch), "cpu")
        labels = torch.from_numpy(embed(encoder, list(concepts.values())))
        heads = Heads(labels, {CONTENT: len(concepts), "tone": 2})
        outputs, words = pa.Table.from_pylist(rows, OUTPUTS), tiny.tokenizer().backend_tokenizer
        save_annotator(folder, identity, encoder, heads, outputs, words, chunk_tokens)
    folder.write_json(MANIFEST, {"annotator": identity})
    return str(output)
