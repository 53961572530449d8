"""Every message that a visitor can cause has its Chinese, and none can slip past gettext."""

import ast
import pickle
import re
from pathlib import Path
from string import Formatter

import polib
from support import ROOT

from hydit import InputError
from hydit.catalog.configs import Card
from hydit.messages import Message
from hydit.models.locate import DEMO_ROOT
from hydit.request.fields import FIELDS
from hydit.request.recipe import WORDS
from hydit.web.translator import Translator

CATALOGUE = {entry.msgid: entry.msgstr for entry in polib.pofile(ROOT / "hydit/web/zh.po")}
OUT_OF_REACH = re.compile(
    r"^(cli|batch|install|integrations)/|^(inference|config)\.py|/(diffusers_|comfyui|hosted|drop_in|random_)"
    r"|^tools/(bench|tune)|^host/(installation|private_torch|warm_process|files|gpu)|^weights/download"
    r"|^server/(access|api_fields|customers|openai_|runner)|^web/(endpoint|routes)|^workers/cluster|^request/fields|^pictures/metadata"
)
"""The command line, the APIs, and what runs before a server starts. A new module is within reach until it is here."""
SPEAKS = re.compile(
    r"(?<!Value)(?<!Key)(?<!Type)(?<!Assertion)(?<!Runtime)(?<!Attribute)(?<!Http)(?<!Memory)Error$"
    r"|^(Message|warn|announce)$|\b_?say$|log\.warning$"
)


def spoken():
    """The place and the first argument of each call that words a message."""
    for path in sorted((ROOT / "hydit").rglob("*.py")):
        name = path.relative_to(ROOT / "hydit").as_posix()
        for node in () if OUT_OF_REACH.search(name) else ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and node.args and SPEAKS.search(ast.unparse(node.func)):
                yield f"{name}:{node.lineno}", node


def templates():
    card = Card.read(DEMO_ROOT)
    written = {call.args[0].value for _, call in spoken() if isinstance(call.args[0], ast.Constant)}
    written |= {*WORDS.values(), *(field.option.what for field in FIELDS), card.description, *card.vocabulary}
    return {text for text in written if re.search("[A-Za-z]", re.sub(r"{[^}]*}", "", text))}


def fields(template):
    return {name for _, name, _, _ in Formatter().parse(template) if name}


def test_each_message_has_a_translation_with_the_same_fields_and_none_is_spare():
    assert templates() == CATALOGUE.keys()
    for english, chinese in CATALOGUE.items():
        assert fields(chinese) == fields(english), english
        assert re.search("[\u4e00-\u9fff]", chinese), english


def test_no_message_is_put_together_before_it_can_be_translated():
    def is_finished(call):
        first = call.args[0]
        is_logged_text = "warning" in ast.unparse(call.func) and isinstance(first, ast.Constant)
        values = [keyword.value for keyword in call.keywords]
        has_words = any(isinstance(one, ast.Constant) and " " in str(one.value) for one in values)
        return isinstance(first, ast.JoinedStr | ast.BinOp) or is_logged_text or has_words

    assert [place for place, call in spoken() if is_finished(call)] == []
    web = [node for path in (ROOT / "hydit/web").glob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    labels = [node.value for node in web if isinstance(node, ast.keyword) and node.arg in ("label", "placeholder")]
    assert not [label for label in labels if isinstance(label, ast.Constant)]


def test_a_message_is_translated_in_its_parts_but_users_text_is_not_and_no_folder_shows():
    source = Path("/srv/my models/a.png").absolute()
    subject = Message("{what}, {source},", what=Message("the image"), source=source)
    error = InputError(
        "{subject} cannot be read ({cause}); give a whole file", subject=subject, cause="/a/b/{c}: the mask"
    )
    error = pickle.loads(pickle.dumps(error))
    assert str(error) == f"the image, {source}, cannot be read (/a/b/{{c}}: the mask); give a whole file"
    assert Translator("en").message(error) == "the image, a.png, cannot be read ({c}: the mask); give a whole file"
    assert Translator("zh").message(error) == "无法读取起始图片“a.png”（{c}: the mask），请上传完整的文件"
