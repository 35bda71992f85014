"""Usage: sdk_driver.py OPTIONS-AS-JSON PROMPT…    A worker for each prompt, three at a time."""

import asyncio
import json
import sys

from claude_agent_sdk import ClaudeAgentOptions, query


async def work(prompt, options, turn):
    async with turn:
        async for _ in query(prompt=prompt, options=options):
            pass


async def main(options, *prompts):
    defaults = {"allowed_tools": ["Bash"], "setting_sources": ["user", "project"]}
    options = ClaudeAgentOptions(**{**defaults, **json.loads(options)})
    turn = asyncio.Semaphore(3)
    await asyncio.gather(*(work(prompt, options, turn) for prompt in prompts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
