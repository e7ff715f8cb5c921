package main

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"batchfit": main}) }

func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("BROKER", kafkatest.NewBroker(t, 10_000).Addr())
			env.Setenv("ADMIN", realkafka.FreeAddress(0))
			env.Setenv("HOME", env.WorkDir)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"wait-ready": waitReady, "wait-log": waitLog},
	})
}

func waitUntil(ts *testscript.TestScript, what string, holds func() bool) {
	for deadline := time.Now().Add(kafkatest.Patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			ts.Fatalf("gave up waiting until %s", what)
		}
	}
}

func waitReady(ts *testscript.TestScript, _ bool, _ []string) {
	waitUntil(ts, "the proxy is ready", func() bool {
		resp, err := http.Get("http://" + ts.Getenv("ADMIN") + "/readyz")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	})
}

// waitLog waits for text in the file "log".
func waitLog(ts *testscript.TestScript, _ bool, args []string) {
	waitUntil(ts, "the log holds "+args[0], func() bool { return strings.Contains(ts.ReadFile("log"), args[0]) })
}
