"""Languages by their ISO 639-1 codes."""

from fourfold.errors import InputError, shown

# Each has its English name and, unless its alphabet is Latin, a few of its commonest letters.
_TABLE = """
af Afrikaans; am Amharic ነው; ar Arabic الم; az Azerbaijani; be Belarusian іўы; bg Bulgarian ъщж; bn Bengali করে;
bs Bosnian; ca Catalan; cs Czech; cy Welsh; da Danish; de German; el Greek και; en English; eo Esperanto; es Spanish;
et Estonian; eu Basque; fa Persian است; fi Finnish; fr French; ga Irish; gl Galician; gu Gujarati અને; ha Hausa;
he Hebrew של; hi Hindi और; hr Croatian; ht Haitian; hu Hungarian; hy Armenian այն; id Indonesian; ig Igbo; is Icelandic;
it Italian; ja Japanese の日; ka Georgian და; kk Kazakh және; km Khmer និង; kn Kannada ಮತ; ko Korean 이다; la Latin;
lo Lao ແລະ; lt Lithuanian; lv Latvian; mk Macedonian јшж; ml Malayalam ഒരു; mn Mongolian бөж; mr Marathi आहे; ms Malay;
mt Maltese; my Burmese သည; ne Nepali छन; nl Dutch; no Norwegian; pa Punjabi ਅਤੇ; pl Polish; ps Pashto او;
pt Portuguese; ro Romanian; ru Russian эжщ; si Sinhala සහ; sk Slovak; sl Slovenian; so Somali; sq Albanian; sr Serbian;
sv Swedish; sw Swahili; ta Tamil ஒரு; te Telugu మరి; th Thai และ; tl Tagalog; tr Turkish; uk Ukrainian іїє; ur Urdu اور;
uz Uzbek; vi Vietnamese; xh Xhosa; yo Yoruba; zh Chinese 的是; zu Zulu
"""
# Their ISO 639-3 codes, which newer Marian models state. Malay's is left out, since it covers Indonesian too.
_LONG_CODES = """
afr:af amh:am ara:ar aze:az bel:be bul:bg ben:bn bos:bs cat:ca ces:cs cym:cy dan:da deu:de ell:el eng:en epo:eo spa:es
est:et eus:eu fas:fa fin:fi fra:fr gle:ga glg:gl guj:gu hau:ha heb:he hin:hi hrv:hr hat:ht hun:hu hye:hy ind:id ibo:ig
isl:is ita:it jpn:ja kat:ka kaz:kk khm:km kan:kn kor:ko lat:la lao:lo lit:lt lav:lv mkd:mk mal:ml mon:mn mar:mr mlt:mt
mya:my nep:ne nld:nl nor:no pan:pa pol:pl pus:ps por:pt ron:ro rus:ru sin:si slk:sk slv:sl som:so sqi:sq srp:sr swe:sv
swa:sw tam:ta tel:te tha:th tgl:tl tur:tr ukr:uk urd:ur uzb:uz vie:vi xho:xh yor:yo zho:zh zul:zu
"""
_ROWS = [row.split() for row in _TABLE.split(";")]

NAMES = {row[0]: row[1] for row in _ROWS}
LETTERS = {row[0]: row[2] for row in _ROWS if len(row) > 2}
_CODES = {name.lower(): code for code, name in NAMES.items()}
_SHORT_CODES = {entry[:3]: entry[4:] for entry in _LONG_CODES.split()}


def code_of(language: object, role: str) -> str | None:
    """A language's code in lower case. It may be given by its English name, and the code need not be one of ours."""
    if language is None:
        return None
    if not isinstance(language, str) or not language:
        raise InputError(f"The {role} language must be a code such as 'en' or 'fr', not {shown(language)}.")
    return _CODES.get(language.lower(), language.lower())


def conflicts(asked: str, stated: str) -> bool:
    """Whether a model that states one language plainly lacks another. A three-letter code may cover several."""
    ours, theirs = _SHORT_CODES.get(asked, asked), _SHORT_CODES.get(stated, stated)
    return ours != theirs and (stated in NAMES or (ours in NAMES and theirs in NAMES))


def name_of(code: str) -> str:
    if code not in NAMES:
        raise InputError(f"{code!r:.40} is not a known language. Use a two-letter code such as 'en', 'fr' or 'de'.")
    return NAMES[code]
