//go:build integration

package integration

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// This file installs the clients under clients/, each the first time that a test needs it.

var built sync.Map

// buildOnce prepares a driver the first time that it is asked for, and returns its command line.
func buildOnce(t testing.TB, name string, build func(dir string) ([]string, error)) []string {
	t.Helper()
	once, _ := built.LoadOrStore(name, sync.OnceValues(func() ([]string, error) {
		cache, err := realkafka.CacheDir()
		if err != nil {
			return nil, err
		}
		dir := filepath.Join(cache, name)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		return build(dir)
	}))
	get, _ := once.(func() ([]string, error))
	command, err := get()
	k.Must(t, err)
	return command
}

func run(dir, name string, args ...string) error {
	cmd := realkafka.Command(name, args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", name, err, out)
	}
	return nil
}

// java returns the command line of a Java driver, built against a version of kafka-clients.
func java(t *testing.T, version, class string) []string {
	t.Helper()
	return javaWith(t, version, class, "org.apache.kafka:kafka-clients:"+version)
}

// javaWith is java for any artifacts, which a name stands for. The heap holds a few copies of the largest record.
func javaWith(t *testing.T, name, class string, artifacts ...string) []string {
	t.Helper()
	return buildOnce(t, "java-"+class+"-"+name, func(dir string) ([]string, error) {
		jars, err := realkafka.Classpath(artifacts...)
		if err != nil {
			return nil, err
		}
		return realkafka.Java(dir+string(filepath.ListSeparator)+jars, "-Xmx1g", class), run("clients/java", "javac", "-J"+realkafka.QuickStart, "-cp", jars, "-d", dir, class+".java")
	})
}

// goClients returns the command line of the driver for franz-go, Sarama and kafka-go.
func goClients(t *testing.T) []string {
	t.Helper()
	return buildOnce(t, "go-clients", func(dir string) ([]string, error) {
		binary := filepath.Join(dir, "clients")
		return []string{binary}, run("clients/go", "go", "build", "-o", binary, ".")
	})
}

// oldFranzGo returns that of the same driver with franz-go 1.20.6, which uses a failed batch's sequence numbers again.
func oldFranzGo(t *testing.T) []string {
	t.Helper()
	return buildOnce(t, "go-clients-old", func(dir string) ([]string, error) {
		binary := filepath.Join(dir, "clients")
		return []string{binary, "franz-go"}, run("clients/go", "go", "build", "-modfile", "old.mod", "-o", binary, ".")
	})
}

// python returns the command line of a Python driver, with a version of kafka-python installed.
func python(t *testing.T, script, kafkaPython string) []string {
	t.Helper()
	return append(slices.Clip(buildOnce(t, "python-"+kafkaPython, func(dir string) ([]string, error) {
		interpreter := filepath.Join(dir, "bin", "python")
		if err := run(".", "python3", "-m", "venv", dir); err != nil {
			return nil, err
		}
		return []string{interpreter}, run(".", interpreter, "-m", "pip", "install", "-q", "-r", "clients/python/requirements.txt", "kafka-python=="+kafkaPython)
	})), "clients/python/"+script)
}

const newKafkaPython = "3.0.13"

func librdkafka(t *testing.T) []string { return python(t, "with_librdkafka.py", newKafkaPython) }

func kafkaJS(t *testing.T) []string { return node(t, "kafkajs.js") }

// node returns the command line of a Node.js driver.
func node(t *testing.T, script string) []string {
	t.Helper()
	dir := buildOnce(t, "node", func(dir string) ([]string, error) {
		for _, name := range []string{"package.json", "kafkajs.js", "with_kafka_node.js", "with_no_kafka.js"} {
			text, err := os.ReadFile(filepath.Join("clients/node", name))
			if err == nil {
				err = os.WriteFile(filepath.Join(dir, name), text, 0o644)
			}
			if err != nil {
				return nil, err
			}
		}
		return []string{dir}, run(dir, "npm", "install", "--no-audit", "--no-fund", "--omit=optional")
	})[0]
	return []string{"node", filepath.Join(dir, script)}
}

var product = flag.String("batchfit", "", "the absolute path of a batchfit binary to run, in place of building one")

// batchfit returns the command line of the product itself, for tests that kill or measure it. It is not built in the
// cache, where a run in another checkout would replace it.
func batchfit(t testing.TB) []string {
	t.Helper()
	if *product != "" {
		return []string{*product}
	}
	binary, err := buildProduct()
	k.Must(t, err)
	return []string{binary}
}

var buildProduct = sync.OnceValues(func() (string, error) {
	dir, err := os.MkdirTemp("", "batchfit-product")
	if err != nil {
		return "", err
	}
	atExit(func() { _ = os.RemoveAll(dir) })
	binary := filepath.Join(dir, "batchfit")
	return binary, run("..", "go", "build", "-o", binary, "./cmd/batchfit")
})
