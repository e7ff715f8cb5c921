package loadtest

import (
	"os"
	"path/filepath"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// Settings are what a deployment gives the proxy.
type Settings struct {
	Name string
	// Env holds variables as NAME=value, and File the keys of the settings file.
	Env  []string
	File map[string]yaml.Node
	// Limit is the container's, or 0.
	Limit int
}

// Defaults sets nothing.
var Defaults = Settings{Name: "defaults"}

// container has the fields that a pod's container and the chart's values share.
type container struct {
	Env       []struct{ Name, Value string }
	Resources struct{ Limits struct{ Memory string } }
	Settings  map[string]yaml.Node
}

func (c container) settings(t testing.TB, name string) Settings {
	var limit config.Size
	k.Must(t, limit.UnmarshalText([]byte(c.Resources.Limits.Memory)))
	k.Equal(t, name+" has a memory limit", limit > 0, true)
	s := Settings{Name: name, File: c.Settings, Limit: int(limit)}
	for _, variable := range c.Env {
		s.Env = append(s.Env, variable.Name+"="+variable.Value)
	}
	return s
}

// Sidecar reads the shipped sidecar's settings. Root is the path to the repository.
func Sidecar(t testing.TB, root string) Settings {
	text, err := os.ReadFile(filepath.Join(root, "deploy/kubernetes/sidecar.yaml"))
	k.Must(t, err)
	var deployment struct {
		Spec struct {
			Template struct {
				Spec struct {
					InitContainers []container `yaml:"initContainers"`
				}
			}
		}
	}
	k.Must(t, yaml.Unmarshal(text, &deployment))
	return deployment.Spec.Template.Spec.InitContainers[0].settings(t, "sidecar")
}

// Chart is Sidecar for the Helm chart's values.
func Chart(t testing.TB, root string) Settings {
	text, err := os.ReadFile(filepath.Join(root, "deploy/helm/batchfit/values.yaml"))
	k.Must(t, err)
	var values container
	k.Must(t, yaml.Unmarshal(text, &values))
	return values.settings(t, "chart")
}
