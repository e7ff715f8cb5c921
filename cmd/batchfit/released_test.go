package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/eventlog"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/tail"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/metrics"
	"github.com/batchfit/batchfit/protocol"
)

// testdata/released/names.txt lists what users' scripts, dashboards and manifests may rely on. A release adds lines to it;
// nothing removes or changes one. Exported Go names are checked by scripts/check-api.

func TestEveryReleasedNameStillExists(t *testing.T) {
	text, err := os.ReadFile("testdata/released/names.txt")
	k.Must(t, err)
	p := proxytest.Start(t, k.NewBroker(t, 10_000).Addr(), func(c *config.Config) { c.Pprof = true })
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: k.Patience}
	current := slices.Concat(commandNames(), metricNames(t), labelValues(), logFields(),
		jsonFields("report", reflect.TypeFor[diagnosis.Report]()), jsonFields("tail", reflect.TypeFor[tail.Line]()), jsonFields("tail", reflect.TypeFor[tail.Gap]()))
	for line := range strings.Lines(string(text)) {
		line = strings.TrimSpace(line)
		if route, ok := strings.CutPrefix(line, "route "); ok {
			resp, err := client.Get("http://" + p.AdminAddr() + route)
			k.Must(t, err)
			k.Must(t, resp.Body.Close())
			k.Equal(t, line, resp.StatusCode, http.StatusOK)
		} else if !slices.Contains(current, line) {
			t.Errorf("released, but gone or changed: %s", line)
		}
	}
}

func TestReleasedSettingsFileStillLoads(t *testing.T) {
	s, err := load([]string{"--config", "testdata/released/settings.yaml"})
	k.Must(t, err)
	k.Equal(t, "settings", fmt.Sprintln(s.Seeds(), s.Mode, s.Limit, s.Grace, s.Mechanism(), s.PolicyFor("logs.app", "shipper-1")),
		"[kafka-1:9092 kafka-2:9092] flag 900000 5s scram-sha-512 {split 1048576 lz4}\n")
}

func commandNames() (names []string) {
	for _, command := range kong.Must(new(commands), kong.DefaultEnvars("BATCHFIT")).Model.Children {
		names = append(names, "command "+command.Name)
		for _, argument := range command.Positional {
			names = append(names, "argument "+command.Name+" "+argument.Name)
		}
		for _, flag := range command.Flags {
			names = append(names, "flag "+command.Name+" --"+flag.Name+" "+strings.Join(flag.Envs, " "))
		}
	}
	return append(names, "variable "+config.PasswordVariable)
}

// describer notes the metrics that are registered, whether or not they have series yet.
type describer struct {
	prometheus.Registerer
	descriptions chan *prometheus.Desc
}

func (d describer) Register(c prometheus.Collector) error {
	c.Describe(d.descriptions)
	return nil
}

func metricNames(t *testing.T) (names []string) {
	d := describer{descriptions: make(chan *prometheus.Desc, 1000)}
	_, err := metrics.New(d, 1)
	k.Must(t, err)
	close(d.descriptions)
	parts := regexp.MustCompile(`fqName: "(\w+)".*variableLabels: (\{.*?\})`)
	for description := range d.descriptions {
		names = append(names, "metric "+strings.Join(parts.FindStringSubmatch(description.String())[1:], " "))
	}
	return names
}

func labelValues() (values []string) {
	for _, outcome := range observe.Outcomes {
		values = append(values, "label outcome="+string(outcome))
	}
	for _, source := range []limits.Source{
		limits.SourceOperator, limits.SourceRequest, limits.SourceTopic, limits.SourceBroker, limits.SourceSegment, limits.SourceLearned, limits.SourceAssumed,
	} {
		values = append(values, "label source="+string(source))
	}
	for _, fault := range []observe.Fault{
		observe.BadRequest, observe.BadResponse, observe.BrokerUnreachable, observe.BrokerClosed, observe.BrokerStalled, observe.ClientStalled,
		observe.TLSFailed, observe.AuthenticationFailed, observe.RequestTooLarge, observe.LegacyProduce, observe.TooManyConnections,
		observe.DecompressionLimit, observe.AcceptFailed, observe.Internal,
	} {
		values = append(values, "label fault="+string(fault))
	}
	return values
}

func jsonFields(path string, of reflect.Type) (fields []string) {
	if of.Kind() == reflect.Slice {
		return jsonFields(path+"[]", of.Elem())
	}
	if of.Kind() != reflect.Struct || of.PkgPath() == "time" {
		return []string{"json " + path + " " + strings.Replace(of.Kind().String(), "struct", "time", 1)}
	}
	for field := range of.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		fields = append(fields, jsonFields(path+"."+name, field.Type)...)
	}
	return fields
}

// logFields returns the fields of a batch's line, a fault's line and their summaries.
func logFields() (fields []string) {
	var out strings.Builder
	log := eventlog.New(zerolog.New(&out))
	for range 2 {
		log.Batch(&observe.Batch{Outcome: observe.Split, CompressedWith: protocol.Gzip, Recovered: true, Cause: "a cause", Error: 1})
		log.Fault(observe.BadRequest, "", "", io.EOF)
	}
	ended, end := context.WithCancel(context.Background())
	end()
	log.Run(ended)
	for _, match := range regexp.MustCompile(`"(\w+)":`).FindAllStringSubmatch(out.String(), -1) {
		fields = append(fields, "log "+match[1])
	}
	return fields
}
