"""Regular expressions for parts of llguidance's Lark dialect. The grammar trial imports no more than this."""

# A string, a comment or a regular expression. One that is not closed runs to the end.
LARK_TEXT = r'"(?:\\.|[^"\\])*+"?|(?://|#)[^\n]*|/(?:\\.|[^/\\])*+/?'
LARK_SPECIAL_TOKEN = r"<[^<>\s]++>"  # such as <|im_end|> or <[17]>
