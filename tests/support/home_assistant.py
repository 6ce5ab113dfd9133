"""Runs Home Assistant's MQTT integration against a broker, and prints its entities and logged problems.

It runs in Home Assistant's own environment: python home_assistant.py CONFIG_DIRECTORY PORT ENTITY_COUNT
"""

import asyncio
import json
import logging
import socket
import sys
from logging.handlers import BufferingHandler

from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.auth import auth_manager_from_config
from homeassistant.setup import async_setup_component


async def read_entities(directory: str, port: int, entity_count: int) -> dict[str, object]:
    hass = core.HomeAssistant(directory)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth_manager_from_config(hass, [], [])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        http = {"server_host": ["127.0.0.1"], "server_port": probe.getsockname()[1]}
    await async_setup_component(hass, "http", {"http": http})
    await hass.async_start()
    flow = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
    flow = await hass.config_entries.flow.async_configure(
        flow["flow_id"], {"broker": "127.0.0.1", "port": port}
    )
    assert flow["type"] == "create_entry", flow
    for _ in range(300):
        if sum(state.state != "unavailable" for state in hass.states.async_all()) >= entity_count:
            break
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)
    entities = {
        state.name: [state.state, state.attributes.get("unit_of_measurement")]
        for state in hass.states.async_all()
    }
    await hass.async_stop()
    return entities


if __name__ == "__main__":
    logging.basicConfig(handlers=[logging.StreamHandler(), handler := BufferingHandler(10**6)])
    result = asyncio.run(read_entities(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
    names = ("mqtt", "sensor", "template")
    problems = [record.getMessage() for record in handler.buffer if any(n in record.name for n in names)]
    print(json.dumps({"entities": result, "problems": problems}))
