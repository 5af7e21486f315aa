"""What one client, and all clients together, may cost the server. docs/serving.md states each of these."""

KIB = 2**10
MIB = 2**20

# Connections
MAX_CONNECTIONS = 16_384  # or twice --max-num-queued-reqs, if that is more
MAX_HEADER_BYTES = 64 * KIB
MAX_HEADERS = 256
MAX_PIPELINED_REQUESTS = 32
KEEP_ALIVE_SECONDS = 75  # longer than clients' and load balancers' own, so that they hang up first

# Bodies
MIN_UPLOAD_BYTES_PER_SECOND = 8 * KIB
# One thread parses and tokenizes the bodies of each size range. These are the ranges' borders.
BODY_SIZE_BORDERS = (4 * KIB, 32 * KIB, 256 * KIB, 2 * MIB)
SMALL_BODY_BYTES = 32 * KIB  # a body up to this size is accepted however many larger ones are waiting
MAX_QUEUED_BODY_BYTES = 128 * MIB  # not yet tokenized, for each size range above SMALL_BODY_BYTES
# Parsing holds Python's interpreter lock, for a time that grows with the count of values.
MAX_JSON_VALUES = 2**21
MAX_JSON_STRINGS_AND_CONTAINERS = 2**18

# Requests
MAX_REQUEST_ID_CHARACTERS = 256  # a longer id is cut
MAX_MESSAGES = 16_384
MAX_TOOL_NAME_CHARACTERS = 256  # in Responses and Messages. A namespace's name is repeated for each tool
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 2**23  # over a request's choices, or the context if that is more
MAX_QUEUED_PROMPT_TOKENS = 2**26  # over the choices of all requests
MAX_TOKENIZER_TOKENS = 2**19  # in /tokenize, /detokenize and count_tokens, or the context if that is more
# Each of these costs the engine time at every step, and so costs every client.
MAX_STOPS = 64
MAX_BAD_WORDS = 256
MAX_WORD_CHARACTERS = 256  # in a stop string or a bad word
MAX_LISTED_TOKENS = 1024  # in logit_bias or stop_token_ids
MAX_ALLOWED_TOKENS = 2**18  # in allowed_token_ids

# Adapters that are loaded while serving
MAX_ADAPTERS = 256  # with those of --lora-modules
MAX_ADAPTER_NAME_CHARACTERS = 256
MAX_ADAPTER_PATH_CHARACTERS = 4096

# Replies
MAX_REPEATED_CHARACTERS = 64 * KIB  # of the request's fields that /v1/responses repeats
MAX_PROMPT_LOGPROBS = 2**24  # over a request's choices
MAX_UNSENT_ENTRIES = 2**24  # generated tokens and their logprobs that wait for one client
