from types import SimpleNamespace

from werkzeug.test import Client

from tests.support import OUTPUT
from tests.support.models import fault_at, mixer_net, monitored_run
from trainmon_tb.plugin import TrainmonPlugin


def test_the_tab_serves_its_script_and_the_incidents_of_a_run():
    plugin = TrainmonPlugin(SimpleNamespace(logdir=str(OUTPUT)))
    routes = {route: Client(application) for route, application in plugin.get_plugin_apps().items()}
    assert not plugin.is_active()
    assert "no such folder" in routes["/incidents"].get().json["error"]

    monitored_run({"run_name": "bad"}, 2, fault_at(1, "last", "forward"), mixer_net)
    monitored_run()
    assert plugin.is_active()
    assert routes["/incidents"].get().json["incidents"] == []
    assert routes["/incidents"].get("?run=bad").json["incidents"][0]["name"] == "last.output"
    assert routes["/incidents"].get("?run=other").status_code == 400
    assert routes[plugin.frontend_metadata().es_module_path].get().mimetype == "text/javascript"
