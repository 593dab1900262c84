"""A typed client for steadylm over gRPC or HTTP, blocking or asyncio. It needs neither torch nor the server's code.

The names exported here are the whole public surface; docs/client.md describes them.
"""

from steadylm_client._async import AsyncClient, AsyncStream
from steadylm_client._errors import ClientError, Status
from steadylm_client._options import EmbedOptions, Image, Message, Options, Prompt, ScoreOptions
from steadylm_client._results import Embedding, Output, Result, Score, Usage
from steadylm_client._sync import Client, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "ClientError",
    "EmbedOptions",
    "Embedding",
    "Image",
    "Message",
    "Options",
    "Output",
    "Prompt",
    "Result",
    "Score",
    "ScoreOptions",
    "Status",
    "Stream",
    "Usage",
]
