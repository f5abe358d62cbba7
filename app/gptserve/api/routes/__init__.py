"""The routes. To add one, write a module here with a `router`, and list that below."""

from gptserve.api.routes import attention, generate, monitoring, playground, tokens
from gptserve.api.routes.anthropic import routes as anthropic
from gptserve.api.routes.openai import chat, completions, embeddings, models
from gptserve.api.routes.responses import routes as responses

# A request is matched against these in order, and /docs shows them in this order too.
ROUTERS = [
    generate.router,
    completions.router,
    chat.router,
    responses.router,
    anthropic.router,
    embeddings.router,
    tokens.router,
    attention.router,
    monitoring.router,
    models.router,
    playground.router,
]
