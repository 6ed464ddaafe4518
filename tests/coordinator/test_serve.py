import json


def test_a_large_heap_is_collected_seldom_and_garbage_still_goes(lab):
    script = lab.script("""
        import gc, json, weakref
        from meshcoord_coordinator.serve import tune_for_many_hosts

        class Cycle:
            def __init__(self):
                self.itself = self

        tune_for_many_hosts()
        collections, garbage = [], weakref.ref(Cycle())
        gc.callbacks.append(lambda phase, _: phase == "stop" and collections.append(phase))
        heap = [[] for _ in range(2_000_000)]
        print(json.dumps([len(collections), garbage() is None]))
    """)
    collections, is_gone = json.loads(lab.python(script).exits(0).out)
    # At a fixed 50,000 objects there would be 40.
    assert collections < 20
    assert is_gone
