"""Agent frameworks complete a loop of calls, with no settings but the server's address."""

import asyncio

import pytest

from tests.chat.test_tools import tagged
from tests.support.chats import CONTEXT, QWEN, saying_at
from tests.support.running import serving

pytestmark = pytest.mark.slow
CALLS = tagged(("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome", "days": 2}'))


def pydantic_ai_loop(url, weather, streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run():
        provider = OpenAIProvider(base_url=url, api_key="unused")
        agent = Agent(OpenAIChatModel("any", provider=provider), tools=[weather])
        async with provider.client:
            if not streamed:
                return (await agent.run("Is it wet?")).output
            async with agent.run_stream("Is it wet?") as result:
                return await result.get_output()

    return asyncio.run(run())


def langchain_loop(url, weather, streamed):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(
        ChatOpenAI(model="any", base_url=url, api_key="unused", streaming=streamed), [weather]
    )
    return agent.invoke({"messages": [("user", "Is it wet?")]})["messages"][-1].content


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", [pydantic_ai_loop, langchain_loop])
def test_an_agent_calls_its_tool_and_then_answers(loop, streamed):
    seen = []

    def weather(city: str, days: int | None = None) -> str:
        """Say if it rains."""
        seen.append((city, days))
        return "rain " * 40

    # The model pads up to each answer, so only a prompt that has the calls in it gets past them.
    model = saying_at(QWEN, {CONTEXT // 2: f"<think>\nHm.\n</think>\n\n{CALLS}", CONTEXT - 9: "Yes."})
    with serving(model) as client:
        assert loop(f"{client.base_url}/v1", weather, streamed) == "Yes."
    assert sorted(seen) == [("Oslo", None), ("Rome", 2)]
