"""TMX, XLIFF, PO, and WMT's test sets."""

import json

import pytest
import yaml

import condgen
from condgen.data.splits import Splits
from toy import tiny_config, write_lines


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
    coded = 'Press <bpt i="1">&lt;b&gt;</bpt>OK<ept i="1">&lt;/b&gt;</ept> <ph>&lt;img/&gt;</ph> <hi>now</hi> &amp; go'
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


def xliff(path, source, target="b", *, before="", attributes=""):
    unit = f"<trans-unit><source {attributes}>{source}</source><target>{target}</target></trans-unit>"
    return write_lines(path, [f'<xliff><file source-language="en" target-language="de">{before}{unit}</file></xliff>'])


@pytest.mark.parametrize(
    ("code", "before", "text"),
    [
        ("<ph>{0}</ph>", "", "{0} "),
        ("<ph>{line}</ph>", "", "{line} "),
        ('<ph>&lt;xliff:g id="n"&gt;%d&lt;/xliff:g&gt;</ph>', "", "%d "),
        ('<ph>&lt;mq:rxt displaytext="n" val="%1$s" /&gt;</ph>', "", "%1$s "),
        ('<ph id="1" dataRef="d"/>', '<originalData><data id="d">{n}</data></originalData>', "{n} "),
        ('<x id="5"/>', '<header><tag-defs><tag id="5"><ph name="n">%s</ph></tag></tag-defs></header>', "%s "),
        ('<ph>&lt;img alt="<sub>A cat</sub>"/&gt;</ph>', "", ""),
        (r"<ph>{\b}</ph>", "", ""),
    ],
)
def test_a_variable_is_kept_wherever_its_text_is_stated(code, before, text, here):
    expected = [(f"Delete {text}files", "b")]
    assert pairs(xliff(here / "a.xlf", f"Delete {code} files", before=before), "xliff") == expected
    assert before or pairs(tmx(here / "a.tmx", {"en": f"Delete {code} files", "de": "b"}), "tmx") == expected


def test_every_unit_is_an_input(model, here):
    path = tmx(here / "a.tmx", {"en": "a"}, {"en": '<ph x="1"/>'}, {"de": "b"}, {"en": "<ph>{0}</ph>"})
    assert [example.source for example in model.read(path)] == ["a", "", "", "{0}"]


def test_trados_file_with_tracked_changes_and_its_original_embedded(here):
    target = 'Der <mrk mtype="x-sdl-deleted">Kater</mrk><mrk mtype="x-sdl-added">Hund</mrk>'
    original = f"<header><internal-file>{'A' * 10_500_000}</internal-file></header>"
    assert pairs(xliff(here / "a.sdlxliff", "The dog", target, before=original), "xliff") == [("The dog", "Der Hund")]


def test_each_side_says_whether_its_line_breaks_count(here):
    path = xliff(here / "a.xlf", "a\nb", "c\n  d", attributes='xml:space="preserve"')
    assert pairs(path, "xliff") == [("a\nb", "c d")]


def test_a_tmx_unit_may_name_its_own_source(here):
    path = tmx(here / "a.tmx", {"en": "dog", "de": "Hund"}, {"en": "cat", "de": "Katze"}, source="*all*")
    text = path.read_text()
    path.write_text(text.replace("<tu>", '<tu srclang="de">'))
    assert pairs(path, "tmx") == [("Hund", "dog"), ("Katze", "cat")]
    path.write_text(text.replace("<tu>", '<tu srclang="de">', 1))
    with pytest.raises(condgen.CondgenError, match="'source' could be any of de, en"):
        pairs(path, "tmx")
    assert pairs(path, "tmx", source="en") == [("dog", "Hund"), ("cat", "Katze")]


def test_long_runs_of_spaces_are_read(here):
    """In quadratic time, this would take hours."""
    text = f"a{' ' * 1_000_000}b"
    assert pairs(xliff(here / "a.xlf", text), "xliff") == [(text, "b")]
    entry = f"<entry><modifiedtripleset><mtriple>{text} | c | d</mtriple></modifiedtripleset></entry>"
    (row,) = condgen.read_records(write_lines(here / "a.xml", [entry]), "webnlg")
    assert row.fields["triples"] == [{"subject": "a b", "predicate": "c", "object": "d"}]


def test_deeply_nested_tags_are_refused(here):
    with pytest.raises(condgen.CondgenError, match=r"a\.xlf:1: "):
        pairs(xliff(here / "a.xlf", "<g>" * 1500 + "</g>" * 1500), "xliff")


@pytest.mark.parametrize("saved_as", ["koi8-r", "utf-8"])
def test_po_is_read_in_its_own_charset(saved_as, here):
    text = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=KOI8-R\\n"\n\nmsgid "Yes"\nmsgstr "Да"\n'
    (here / "a.po").write_bytes(text.encode(saved_as))
    assert pairs(here / "a.po", "po") == [("Yes", "Да")]


@pytest.mark.parametrize("line", ['"more"', "# more"])
def test_an_endless_po_entry_is_refused(line, here):
    with pytest.raises(condgen.CondgenError, match="over the limit of 10,000 lines"):
        pairs(write_lines(here / "a.po", ['msgid "a"', 'msgstr "b"', *[line] * 20_000]), "po")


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


def documents(path, *texts):
    """An SGML file with a document for each (id, text)."""
    return write_lines(path, ["<srcset>", *(f'<doc docid="{id}"><seg id="1">{text}</seg></doc>' for id, text in texts)])


def test_test_sets_are_joined_on_their_ids(model, here):
    sources = documents(here / "a.sgm", ("x", "eins"), ("y", "zwei"))
    targets = documents(here / "b.sgm", ("y", "two"), ("x", "one"))
    task = condgen.load_config(tiny_config(data={"source": sources, "target": targets, "dev": {}})).tasks["main"]
    for rows in (model.read(sources, references=[targets]), Splits(task).train()):
        assert [(row.source, *row.references) for row in rows] == [("eins", "one"), ("zwei", "two")]
    with pytest.raises(condgen.CondgenError, match="do not hold the same segments: 'y 1'"):
        list(model.read(sources, references=[documents(here / "c.sgm", ("x", "one"), ("z", "two"))]))
    with pytest.raises(condgen.CondgenError, match=r"d\.sgm:3: another segment has the id 'x 1'"):
        list(model.read(documents(here / "d.sgm", ("x", "eins"), ("x", "zwei"))))


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("a.txt", "1\n00:00:01,000 --> 00:00:02,000\nHello", "SRT"),
        ("a.txt", "WEBVTT\n\n00:01.000 --> 00:02.000", "WebVTT"),
        ("a.txt", "<!DOCTYPE html>\n<p>Hello", "HTML"),
        ("a.html", "Hello <b>you</b>", "HTML"),
        ("a.txt", '<?xml version="1.0"?>\n<notes/>', "XML"),
    ],
)
def test_markup_is_refused_unless_lines_are_asked_for(file, text, name, model, here):
    path = write_lines(here / file, [text])
    for attempt in (lambda: list(model.read(path)), lambda: condgen.draft_config([path, path])):
        with pytest.raises(condgen.CondgenError, match=f"looks like {name}.*--format lines"):
            attempt()
    for references in (False, [path]):
        assert [row.source for row in model.read(path, references=references, format="lines")] == text.split("\n")
    assert yaml.safe_load(condgen.draft_config([path, path], format="lines"))["data"]["format"] == "lines"


@pytest.mark.parametrize("lines", [["<2de> Hello", "<2fr> Hello"], ["<s> a </s>"] * 2, ["<p>a</p>", "<h1>b</h1>"]])
def test_lines_with_tags_are_no_markup(lines, model, here):
    assert [row.source for row in model.read(write_lines(here / "a.txt", lines))] == lines
