from squeezr_addons.service import login


def test_supervisor_restarts_proxy_until_clean_exit(home, tmp_path, monkeypatch):
    run_log = tmp_path / "runs"
    script = f"""echo $SQUEEZR_HOME >> '{run_log}'
        case $(grep -c . '{run_log}') in 1) kill -9 $$;; 2) exit {login.RESTART_EXIT_CODE};; esac"""
    monkeypatch.setattr(login, "SERVE_COMMAND", ("sh", "-c", script))
    monkeypatch.setattr(login, "RETRY_DELAY_SECONDS", 0)
    login.run_service(home, supervise=True)
    assert run_log.read_text().splitlines() == [str(home)] * 3
