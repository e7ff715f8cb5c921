// Package realkafka starts real Kafka brokers on loopback for tests. It needs Java 17 or later and Maven, which
// fetches the jars into the user's cache the first time.
package realkafka

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// fetching keeps Maven runs apart: they share a local repository.
var fetching sync.Mutex

// CacheDir returns the directory for what tests download or build.
func CacheDir() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "batchfit")
	return dir, os.MkdirAll(dir, 0o755)
}

// Classpath returns a class path with the given artifacts, each as group:name:version, and all that they need.
func Classpath(artifacts ...string) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	fetching.Lock()
	defer fetching.Unlock()
	dir := filepath.Join(cache, strings.ReplaceAll(artifacts[0], ":", "_"))
	if _, err := os.Stat(dir); errors.Is(err, os.ErrNotExist) {
		if err := fetch(dir, artifacts); err != nil {
			return "", fmt.Errorf("fetching %s with Maven: %w", artifacts[0], err)
		}
	}
	return filepath.Join(dir, "*"), nil
}

// fetch fills dir completely or not at all.
func fetch(dir string, artifacts []string) error {
	work, err := os.MkdirTemp(filepath.Dir(dir), "fetch")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	var pom strings.Builder
	pom.WriteString("<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>jars</artifactId><version>1</version><dependencies>")
	for _, artifact := range append(artifacts, "org.slf4j:slf4j-simple:1.7.36", "org.slf4j:slf4j-api:1.7.36") {
		name := strings.Split(artifact, ":")
		fmt.Fprintf(&pom, "<dependency><groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version></dependency>", name[0], name[1], name[2])
	}
	pom.WriteString("</dependencies></project>")
	if err := os.WriteFile(filepath.Join(work, "pom.xml"), []byte(pom.String()), 0o644); err != nil {
		return err
	}
	maven := exec.Command("mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib", "-DexcludeArtifactIds=slf4j-log4j12,rocksdbjni")
	maven.Dir, maven.Env = work, append(os.Environ(), "MAVEN_OPTS="+os.Getenv("MAVEN_OPTS")+" "+QuickStart)
	if out, err := maven.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return os.Rename(filepath.Join(work, "lib"), dir)
}
