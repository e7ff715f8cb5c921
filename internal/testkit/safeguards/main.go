// Command safeguards takes each safeguard of the request path out in turn, and says which test notices. It changes no
// file, and is run from the module's root:
//
//	go run ./internal/testkit/safeguards
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
)

var (
	schedules = flag.Int("schedules", 100_000, "how many schedules the simulation gets to notice")
	only      = flag.String("only", "", "take out only the safeguards whose names match this regular expression")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	wanted, err := regexp.Compile(*only)
	if err != nil {
		log.Fatal(err)
	}
	if noticed, err := (safeguard{file: "produce/step.go", code: "package produce", without: "package produce"}).takeOut(); err == nil {
		log.Fatal("with every safeguard in place, this fails already: ", noticed)
	}
	fmt.Println("| Safeguard taken out | Noticed by |\n|---|---|")
	for _, s := range safeguards {
		if !wanted.MatchString(s.name) {
			continue
		}
		noticed, failure := s.takeOut()
		if failure != nil {
			noticed, err = "**NOTHING**", errors.Join(err, fmt.Errorf("%s: %w", s.name, failure))
		}
		fmt.Printf("| %s | %s |\n", s.name, noticed)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// changed returns the safeguard's file without it.
func (s safeguard) changed(root string) ([]byte, error) {
	source, err := os.ReadFile(filepath.Join(root, "internal", s.file))
	if n := bytes.Count(source, []byte(s.code)); err == nil && n != 1 {
		err = fmt.Errorf("%s holds %q %d times, not once", s.file, s.code, n)
	}
	return bytes.Replace(source, []byte(s.code), []byte(s.without), 1), err
}

func (s safeguard) takeOut() (noticedBy string, err error) {
	source, err := s.changed(".")
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp("", "batchfit-safeguard")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	changed, overlay := filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
	replacements, _ := json.Marshal(map[string]map[string]string{"Replace": {filepath.Join("internal", s.file): changed}})
	if err := errors.Join(os.WriteFile(changed, source, 0o644), os.WriteFile(overlay, replacements, 0o644)); err != nil {
		return "", err
	}
	for _, suite := range []struct {
		failure, name string
		args          []string
	}{
		{`schedule (\d+) \(.*\): (.*)`, "the simulation, at schedule $1: $2", []string{"./internal/produce", "-run", "Simulated", "-timeout", "0", "-schedules", fmt.Sprint(*schedules)}},
		{`--- FAIL: (\w+)`, "`$1`", []string{"-skip", "Simulated", "./internal/ledger", "./internal/produce", "./proxy"}},
	} {
		out, err := exec.Command("go", append([]string{"test", "-vet=off", "-overlay", overlay}, suite.args...)...).CombinedOutput()
		failure := regexp.MustCompile(suite.failure)
		if match := failure.FindSubmatchIndex(out); match != nil {
			return string(failure.Expand(nil, []byte(suite.name), out, match)), nil
		} else if bytes.Contains(out, []byte("\npanic: runtime error")) {
			return "the simulation, by a panic", nil
		} else if err != nil {
			return "", fmt.Errorf("%w\n%s", err, out)
		}
	}
	return "", errors.New("no test notices")
}
