from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot

from sensord.store.keys import RedisKeys

KEYS = RedisKeys()
SENSOR_IDS = st.lists(st.sampled_from(["{", "}", "%", "%7D", ":", "tags", "a", "é"]), max_size=4).map("".join)


def get_sensor_keys(sensor_id):
    key_getters = (
        KEYS.get_entries_key,
        KEYS.get_latest_key,
        KEYS.get_state_key,
        KEYS.get_markers_key,
        KEYS.get_index_key,
        KEYS.get_days_key,
    )
    return {get_key(sensor_id) for get_key in key_getters} | {KEYS.get_summaries_key(sensor_id, 20_000)}


def test_keys_contain_plain_sensor_ids_verbatim():
    assert KEYS.get_entries_key("41") == "sensord:{41}:tags"
    assert KEYS.get_latest_key("=Café <b>: north") == "sensord:{=Café <b>: north}:latest"


@given(st.sets(SENSOR_IDS, min_size=20))
def test_keys_of_different_sensors_do_not_collide(sensor_ids):
    keys = [key for sensor_id in sensor_ids for key in get_sensor_keys(sensor_id)]
    assert len(set(keys)) == len(keys)


@given(SENSOR_IDS)
def test_keys_of_one_sensor_share_cluster_slot(sensor_id):
    assert len({key_slot(key.encode()) for key in get_sensor_keys(sensor_id)}) == 1
