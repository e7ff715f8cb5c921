package main

import (
	"net/http"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/batchfit/batchfit/internal/kafkatest"
	"github.com/batchfit/batchfit/internal/realkafka"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"batchfit": main}) }

func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("BROKER", kafkatest.NewBroker(t, 10_000).Addr())
			env.Setenv("ADMIN", realkafka.FreeAddress(0))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"wait-ready": waitReady},
	})
}

func waitReady(ts *testscript.TestScript, _ bool, _ []string) {
	for deadline := time.Now().Add(kafkatest.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if resp, err := http.Get("http://" + ts.Getenv("ADMIN") + "/readyz"); err == nil {
			if _ = resp.Body.Close(); resp.StatusCode == http.StatusOK {
				return
			}
		}
	}
	ts.Fatalf("the proxy did not turn ready")
}
