//go:build integration

package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// This file runs a test again in a network namespace of its own, with its own hosts file. That needs root.

const (
	namespaceVariable = "TEST_NAMESPACE"
	proxyUID          = "65532"
	defaultAdmin      = "127.0.0.1:19090"
)

// hosts are the addresses that the namespace has on its loopback interface, beside the usual ones.
var hosts = map[string]string{
	"192.0.2.1": "kafka.example.com", "192.0.2.10": "kafka.test", "2001:db8::10": "kafka6.test", "192.0.2.11": "one.test", "192.0.2.12": "two.test",
	"192.0.2.20": "other.test", "192.0.2.30": "bootstrap.test", "192.0.2.77": "app.test", "192.0.2.40": "bootstrap.kafka.example.com b1.kafka.example.com",
}

// namespace is what the test gets from outside, where there is a network to build things with.
type namespace struct {
	// Outside names the machine's own network namespace.
	Outside string
	// Dir can be read by every user.
	Dir string
	// Commands holds command lines by name.
	Commands map[string][]string
}

func currentNamespace(t *testing.T) string {
	name, err := os.Readlink("/proc/self/ns/net")
	k.Must(t, err)
	return name
}

// inNamespace calls prepare outside, and then test inside.
func inNamespace(t *testing.T, prepare func() map[string][]string, test func(*namespace)) {
	if given := os.Getenv(namespaceVariable); given != "" {
		var n namespace
		k.Must(t, json.Unmarshal([]byte(given), &n))
		k.Equal(t, "this is the machine's own network", currentNamespace(t) == n.Outside, false)
		n.setUp(t)
		test(&n)
		return
	}
	if t.Parallel(); os.Geteuid() != 0 {
		t.Skip("making a network namespace needs root")
	}
	dir, err := os.MkdirTemp("", "batchfit-namespace")
	k.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	k.Must(t, os.Chmod(dir, 0o755))
	k.Must(t, run(".", "install", "-m", "755", batchfit(t)[0], filepath.Join(dir, "batchfit")))
	given, err := json.Marshal(namespace{Outside: currentNamespace(t), Dir: dir, Commands: prepare()})
	k.Must(t, err)

	only := "^" + t.Name() + "$"
	if _, subtests, found := strings.Cut(flagValue("test.run"), "/"); found {
		only += "/" + subtests
	}
	inside := realkafka.Command(os.Args[0], "-test.v", "-test.timeout=10m", "-test.run="+only)
	inside.Env = append(os.Environ(), namespaceVariable+"="+string(given))
	inside.SysProcAttr.Unshareflags = syscall.CLONE_NEWNET | syscall.CLONE_NEWNS
	out, err := inside.CombinedOutput()
	t.Logf("in the namespace:\n%s", out)
	k.Must(t, err)
	k.Contains(t, string(out), "--- PASS: "+t.Name()+" ")
}

func (n *namespace) setUp(t *testing.T) {
	k.Must(t, run(".", "ip", "link", "set", "lo", "up"))
	lines := "127.0.0.1 localhost\n"
	for address, names := range hosts {
		k.Must(t, run(".", "ip", "address", "add", address, "dev", "lo"))
		lines += address + " " + names + "\n"
	}
	hostname, _ := os.Hostname()
	k.Must(t, syscall.Mount(n.file(t, "hosts", lines+"127.0.0.1 "+hostname+"\n"), "/etc/hosts", "", syscall.MS_BIND, ""))
}

func (n *namespace) file(t *testing.T, name, text string) (file string) {
	t.Helper()
	file = filepath.Join(n.Dir, name)
	k.Must(t, os.WriteFile(file, []byte(text), 0o644))
	return file
}

// asUser returns the command line of batchfit under a user id.
func (n *namespace) asUser(uid string, args ...string) []string {
	return append([]string{"setpriv", "--reuid", uid, "--regid", uid, "--clear-groups", "--pdeathsig", "keep", filepath.Join(n.Dir, "batchfit")}, args...)
}

// output runs a command, and returns what it printed with single spaces.
func output(command []string) (string, error) {
	out, err := realkafka.Command(command[0], command[1:]...).CombinedOutput()
	return strings.Join(strings.Fields(string(out)), " "), err
}

func mustOutput(t *testing.T, command ...string) string {
	t.Helper()
	out, err := output(command)
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
	return out
}

// daemon starts a process, waits until it listens at an address, and kills it when the test ends.
func daemon(t *testing.T, address string, args ...string) *realkafka.Process {
	t.Helper()
	p := &realkafka.Process{Args: args, Address: address, LogFile: filepath.Join(t.TempDir(), "log")}
	t.Cleanup(func() {
		if p.Stop(os.Kill); t.Failed() {
			t.Logf("the end of the output of %s:\n%s", args, p.Output(5000))
		}
	})
	k.Must(t, p.Restart(os.Kill))
	return p
}

// served is a proxy process whose Address is its admin address.
type served struct {
	*realkafka.Process
	t *testing.T
	n *namespace
}

// serve starts the proxy as its own user, with the default addresses unless the flags have others.
func (n *namespace) serve(t *testing.T, flags ...string) served {
	t.Helper()
	return n.serveAs(t, proxyUID, flags...)
}

func (n *namespace) serveAs(t *testing.T, uid string, flags ...string) served {
	t.Helper()
	state, err := os.MkdirTemp(n.Dir, "state")
	k.Must(t, err)
	k.Must(t, os.Chmod(state, 0o777))
	admin := defaultAdmin
	if i := slices.Index(flags, "--admin"); i >= 0 {
		admin = flags[i+1]
	}
	return served{daemon(t, admin, slices.Concat([]string{"env", "STATE_DIRECTORY=" + state}, n.asUser(uid, "serve", "--grace", "0s"), flags)...), t, n}
}

func (p served) log() string { return p.Output(math.MaxInt32) }

func (p served) readiness() (string, error) {
	return output(p.n.asUser(proxyUID, "health", "--ready", "--admin", p.Address))
}

func (p served) waitReady() served {
	p.t.Helper()
	k.Eventually(p.t, "the proxy is ready", func() bool {
		_, err := p.readiness()
		return err == nil
	})
	return p
}

func (p served) report() (report diagnosis.Report) {
	p.t.Helper()
	command := p.n.asUser(proxyUID, "report", "--json", "--admin", p.Address)
	out, err := exec.Command(command[0], command[1:]...).Output()
	k.Must(p.t, err)
	k.Must(p.t, json.Unmarshal(out, &report))
	return report
}

// waitFinding returns the evidence and the remedy of a finding.
func (p served) waitFinding(kind string) (text string) {
	p.t.Helper()
	k.Eventually(p.t, "there is a finding "+kind, func() bool {
		for _, f := range p.report().Findings {
			if f.Kind == kind {
				text = f.Evidence + " " + f.Remedy
				return true
			}
		}
		time.Sleep(200 * time.Millisecond)
		return false
	})
	return text
}

// wantOwnFindings compares the kinds of the findings about the proxy itself.
func (p served) wantOwnFindings(kinds ...string) {
	p.t.Helper()
	var got []string
	for _, f := range p.report().Findings {
		if f.About == "proxy" {
			got = append(got, f.Kind)
		}
	}
	slices.Sort(got)
	k.Equal(p.t, "the proxy's findings", fmt.Sprint(got), fmt.Sprint(kinds))
}

func flagValue(name string) string { return flag.Lookup(name).Value.String() }
