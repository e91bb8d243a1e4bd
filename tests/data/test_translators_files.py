"""TMX, XLIFF, PO, and WMT's test sets."""

import json

import pytest
import yaml

import condgen
from toy import write_lines


def pairs(path, format, source="source", target="target"):
    return [(row.fields[source], row.fields[target]) for row in condgen.read_records(path, format, [source, target])]


def tmx(path, *units, source="en", head="", encoding="utf-8"):
    variants = ("".join(f'<tuv xml:lang="{k}"><seg>{text}</seg></tuv>' for k, text in unit.items()) for unit in units)
    body = "".join(f"<tu>{each}</tu>\n" for each in variants)
    text = (
        f'<?xml version="1.0" encoding="{encoding}"?>{head}<tmx><header srclang="{source}"/><body>\n{body}</body></tmx>'
    )
    path.write_text(text, encoding=encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tmx_gives_pairs_without_inline_codes(encoding, here, caplog):
    coded = 'Press <bpt i="1">&lt;b&gt;</bpt>OK<ept i="1">&lt;/b&gt;</ept> <ph>{img}</ph> <hi>now</hi> &amp; go'
    units = {"de-DE": "Drücke OK", "EN-us": coded}, {"en": "Alone"}, {"en-GB": "Colour", "de_AT": "Farbe"}
    path = tmx(here / "a.tmx", *units, head='<!DOCTYPE tmx SYSTEM "tmx14.dtd">', encoding=encoding)
    expected = [("Press OK now & go", "Drücke OK"), ("Colour", "Farbe")]
    assert pairs(path, "tmx") == pairs(path, "tmx", "en", "DE") == expected
    assert all(part in caplog.text for part in ("1 untranslated", "left out: 3 in all", "mixes de-at and de-de"))
    assert pairs(path, "tmx", "de_AT", "en") == [("Farbe", "Colour")]


@pytest.mark.parametrize(
    "units", [[{"en": "a", "de": "b", "fr": "c"}], [{"en": "a", "de": "b"}, {"en": "a", "fr": "c"}]], ids=["one", "two"]
)
def test_several_languages_need_a_choice(units, here):
    with pytest.raises(condgen.CondgenError, match=r"'target' could be any of de, fr.*--target-field fr"):
        pairs(tmx(here / "a.tmx", *units), "tmx")
    assert pairs(here / "a.tmx", "tmx", target="fr") == [("a", "c")]
    with pytest.raises(condgen.CondgenError, match="Its languages are: de, en, fr"):
        pairs(here / "a.tmx", "tmx", target="es")


def test_naming_one_side_leaves_the_other_language_to_the_other(here):
    path = tmx(here / "a.tmx", {"en": "one<ph>&lt;br/&gt;</ph>two", "de": "eins"}, {"en": "alone"})
    assert pairs(path, "tmx", source="de") == pairs(path, "tmx", target="en") == [("eins", "one two")]
    assert pairs(path, "tmx", source="en") == pairs(path, "tmx", target="de") == [("one two", "eins")]


def test_two_variants_of_a_language_are_told_apart(here):
    path = tmx(here / "a.tmx", {"en": "bus", "pt-BR": "ônibus", "pt-PT": "autocarro"}, source="*all*")
    assert pairs(path, "tmx", target="pt-br") == [("bus", "ônibus")]
    with pytest.raises(condgen.CondgenError, match="'pt' could be any of pt-br, pt-pt"):
        pairs(path, "tmx", target="pt")


def test_xml_opens_no_other_file_and_bounds_its_entities(here):
    secret = write_lines(here / "secret.txt", ["secret"])
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    for entities in (f'<!ENTITY e9 SYSTEM "{secret.as_uri()}">', f'<!ENTITY e0 "ha">{laughs}'):
        with pytest.raises(condgen.CondgenError, match=r"a\.tmx:\d+: not valid XML"):
            pairs(tmx(here / "a.tmx", {"en": "&e9;", "de": "b"}, head=f"<!DOCTYPE tmx [{entities}]>"), "tmx")


XLIFF_1 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en" target-language="de"><body>
<group><trans-unit><source>Save <g id="1">all</g>
    <x id="2" equiv-text="%s"/></source><target>Speichere <x id="2" equiv-text="%s"/><bx id="3"/></target>
  <alt-trans><source>Other</source><target>Anders</target></alt-trans><note>A note</note></trans-unit></group>
<trans-unit><source>New</source></trans-unit>
<trans-unit><source>Copy</source><target state="needs-translation">Copy</target></trans-unit>
<trans-unit><source>A. B.</source><target><mrk mtype="seg">A.</mrk> <mrk mtype="seg"/></target></trans-unit>
<trans-unit><source>Doubt</source><target state="needs-review-translation">Zweifel</target></trans-unit>
</body></file></xliff>"""
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file><unit>
<segment><source>Save <pc id="1">all</pc> <ph id="2" equiv="%s"/></source><target>Speichere <ph equiv="%s"/></target>
</segment><ignorable><source> </source></ignorable><segment><source>New</source></segment>
<segment state="initial"><source>Copy</source><target>Copy</target></segment></unit></file></xliff>"""


@pytest.mark.parametrize(("text", "skipped"), [(XLIFF_1, "3 untranslated, 1 fuzzy"), (XLIFF_2, "2 untranslated.")])
def test_xliff_gives_finished_translations(text, skipped, here, caplog):
    path = write_lines(here / "a.xlf", [text])
    assert pairs(path, "xliff") == pairs(path, "xliff", "en", "de") == [("Save all %s", "Speichere %s")]
    assert skipped in caplog.text


PO = r"""msgid ""
msgstr "Language: ar\nPlural-Forms: nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;\n"

msgctxt "menu"
msgid "Say "
"\"hi\""
msgstr "hello"

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "none"
msgstr[1] "one"
msgstr[2] "many"

#, fuzzy
msgid "Doubt"
msgstr "perhaps"

msgid "New"
msgstr ""

#~ msgid "Old"
#~ msgstr "gone"
"""


def test_po_pairs_plurals_and_counts_what_it_skips(here, caplog):
    path = write_lines(here / "a.po", [PO.replace("hello", "a\u2028b")])
    expected = [('Say "hi"', "a\u2028b"), ("%d file", "one"), ("%d files", "none"), ("%d files", "many")]
    assert pairs(path, "po") == pairs(path, "po", "en", "ar") == expected
    assert "1 fuzzy, 1 untranslated, 1 obsolete" in caplog.text


def test_generate_translates_the_units_that_training_skips(trained, here, cli):
    shown = cli("generate", trained, write_lines(here / "a.po", [PO]), "--with-input")
    assert [line.partition("\t")[0] for line in shown.splitlines()][1:] == ["%d file", "%d files", "Doubt", "New"]


@pytest.mark.parametrize(("name", "text"), [("a.po", PO), ("a.xlf", XLIFF_1), ("a.xml", XLIFF_2)])
def test_init_drafts_a_translation_model(name, text, here):
    draft = condgen.draft_config([write_lines(here / name, [text])])
    assert (yaml.safe_load(draft)["encoder"], '#   source: "Sa' in draft) == ("text", True)


TEXTS = ["AT&T is not <big> at all.", "It rains a lot today."]
OTHERS = ["A firm that is small, it seems.", "Much rain falls on this day."]


def sgml(path, *references):
    segments = ("".join(f'<seg id="{n}"> {text} </seg>\n' for n, text in enumerate(texts)) for texts in references)
    documents = "".join(f'<DOC sysid="r{n}" docid="d"><p>\n{each}</p></DOC>\n' for n, each in enumerate(segments))
    return write_lines(path, [f'<refset trglang="en">\n{documents}</refset>'])


def wmt_xml(path, **sides):
    escaped = {side: [text.replace("&", "&amp;").replace("<", "&lt;") for text in own] for side, own in sides.items()}
    parts = (
        f"<{side[:3]}><p>" + "".join(f'<seg id="{n}">{text}</seg>' for n, text in enumerate(own)) + f"</p></{side[:3]}>"
        for side, own in escaped.items()
    )
    return write_lines(path, [f"<dataset><collection><doc>{''.join(parts)}</doc></collection></dataset>"])


def test_perfect_output_scores_100_against_wmts_files(here, cli):
    outputs = write_lines(here / "out.txt", TEXTS)
    xml = wmt_xml(here / "a.xml", src=["a", "b"], ref1=OTHERS, ref2=TEXTS, hyp=["no", "no"])
    for references in (sgml(here / "a.sgm", OTHERS, TEXTS), xml):
        assert json.loads(cli("metrics", outputs, references, "--json")) == pytest.approx({"bleu": 100, "chrf": 100})
    assert cli("metrics", outputs, "a.sgm", "--source", "a.sgm") == cli("metrics", outputs, "a.sgm")
    assert json.loads(cli("metrics", xml, xml, "--json"))["bleu"] == 0  # its outputs, not its references


def test_sgml_files_are_a_source_and_a_target(model, here):
    sources, targets = sgml(here / "src.sgm", ["eins", "zwei"]), sgml(here / "ref.sgm", TEXTS, OTHERS)
    expected = [("eins", (TEXTS[0], OTHERS[0])), ("zwei", (TEXTS[1], OTHERS[1]))]
    assert [(each.source, each.references) for each in model.read(sources, references=[targets])] == expected
    assert yaml.safe_load(condgen.draft_config([sources, targets]))["data"]["train"]["target"] == "ref.sgm"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("1\n00:00:01,000 --> 00:00:02,000\nHello", "SRT"),
        ("WEBVTT\n\n00:01.000 --> 00:02.000", "WebVTT"),
        ("<!DOCTYPE html>\n<p>Hello", "HTML"),
        ('<?xml version="1.0"?>\n<notes/>', "XML"),
        ("<2de> Hello\n<2fr> Hello", None),
        ("<s> one </s>\n<s> two </s>", None),
    ],
)
def test_markup_that_is_read_as_lines_is_named(text, name, model, here, caplog):
    list(model.read(write_lines(here / "a.txt", [text])))
    assert f"looks like {name}" in caplog.text if name else not caplog.text
