"""Language detection, morphology, alignment and decorations, which need no encoder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synvis.models.bundled import is_multilingual, load_bundled_lexicon, split_vocabulary
from synvis.synsets.alignment import Aligner
from synvis.synsets.tag_words import TagWords
from synvis.synsets.terms import Terms


def create_aligner(tags):
    return Aligner(
        tags, TagWords(split_vocabulary(tags), load_bundled_lexicon().select_languages(tags))
    )


def compute_features(first, second, *other_tags):
    features = create_aligner([first, second, *other_tags]).compute_features(*np.array([[0], [1]]))
    return {name: values[0] for name, values in features.items()}


@pytest.mark.parametrize(
    ("first", "second", "is_conflict"),
    [
        ("red sofa", "red couches", False),
        ("colour pencil", "color pencils", False),
        ("door of glass", "glass door", False),
        ("chaises en bois", "chaise en bois", False),
        ("red sofa", "blue sofa", True),
        ("seat belts", "seat belt covers", True),
        ("boat house", "house boat", True),
        ("Roadster GT", "Roadster GTS", True),
        ("Roadster", "Roadster S", True),
        ("grade B-", "grade B", True),
        ("-5 degrees", "5 degrees", True),
        ("K-Series", "M-Series", True),
        ("pine floor", "pineapple floor", True),
        ("1.5 l bottle", "15 l bottle", True),
        ("usb to hdmi", "hdmi to usb", True),
        ("magnetic tape", "nonmagnetic tape", True),
        ("chaise avec accoudoirs", "chaise sans accoudoirs", True),
    ],
)
def test_unmatched_content_words_are_conflicts(first, second, is_conflict):
    assert compute_features(first, second)["words/conflict"] == is_conflict
    assert compute_features(second, first)["words/conflict"] == is_conflict


@given(st.lists(st.text(min_size=1, max_size=12).filter(str.strip), min_size=2, max_size=4))
def test_any_text_can_be_aligned(tags):
    features = compute_features(*tags)
    assert 0 <= features["unmatched/fewer"] <= features["unmatched/more"]
    assert compute_features(tags[0], tags[0])["unmatched/more"] == 0


def test_decorations_are_learned_but_words_and_morphemes_are_not():
    bases = ["garden", "travel", "sketch", "surf"]
    forms = "{}", "zork{}", "{}ofzork", "{}lover", "un{}", "{} xq"
    tags = [form.format(base) for form in forms for base in bases]
    learned = {d.affix for bases in create_aligner(tags).bases for d in bases.values() if d}
    assert learned == {"zork", "ofzork"}


def test_german_compounds_are_split():
    tags = ["Gitarrenkoffergriff", "Tisch", "Fenster", "Schrank"]
    assert create_aligner(tags).vocabulary.tags[0].lemmas == ["gitarre", "koffer", "griff"]


@pytest.mark.parametrize(
    ("tags", "languages", "needs_multilingual_encoder"),
    [
        ("dog,sunset,selfie,red dress", ["en"], False),
        ("dog,sunset,perro,red dress", ["en", "es"], False),
        ("chien,fenêtre,coucher de soleil,voitures", ["fr", "en"], True),
        ("แมว,สุนัข", ["en"], True),
    ],
)
def test_languages_are_detected(tags, languages, needs_multilingual_encoder):
    assert [*load_bundled_lexicon().select_languages(tags.split(",")).language_weights] == languages
    assert is_multilingual(tags.split(",")) == needs_multilingual_encoder


def test_bundled_lexicon_matches_nltk_wordnet(wn):
    words = ["car", "automobile", "vehicle", "truck", "happy", "unhappy", "cat", "sofa", "couch"]
    a, b = np.triu_indices(len(words), 1)
    lexicon = load_bundled_lexicon()
    terms = Terms([(word,) for word in words], TagWords([], lexicon))
    features = terms.compute_features(a, b, terms.match_terms(a, b)[0], "tag")
    is_ancestor = (lexicon.compute_ancestors(terms.senses) @ terms.senses.T).toarray() > 0
    senses = [{lemma.synset() for lemma in wn.lemmas(word)} for word in words]
    for pair, (i, j) in enumerate(zip(a, b, strict=True)):
        antonyms = {o.synset() for s in senses[i] for n in s.lemmas() for o in n.antonyms()}
        ancestors = {x for s in senses[i] for path in s.hypernym_paths() for x in path[:-1]}
        assert (features["tag/shared sense"][pair] > 0) == bool(senses[i] & senses[j])
        assert (features["tag/opposites"][pair] > 0) == bool(antonyms & senses[j])
        assert is_ancestor[i, j] == bool(ancestors & senses[j])
