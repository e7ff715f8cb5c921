package proxy_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func lending(passwordFile string) proxytest.Setting {
	return func(c *config.Config) { c.SASLMechanism, c.SASLUser, c.SASLPasswordFile = "plain", "app", passwordFile }
}

// acceptPassword makes a broker take one password, for sessions of a minute.
func acceptPassword(broker *k.Broker, password string) {
	broker.Script(func(e *k.Exchange) {
		if req, ok := e.Request.(*kmsg.SASLAuthenticateRequest); ok {
			resp := &kmsg.SASLAuthenticateResponse{Version: req.Version, SessionLifetimeMillis: 60_000}
			if e.Response = resp; !strings.HasSuffix(string(req.SASLAuthBytes), "\x00"+password) {
				resp.ErrorCode = kerr.SaslAuthenticationFailed.Code
			}
		}
	})
}

// withScriptedBroker is inBubble for a broker that is prepared before the proxy starts.
func withScriptedBroker(t *testing.T, prepare func(*k.Broker), test func(*testing.T, *k.Broker, *proxytest.Proxy), settings ...proxytest.Setting) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		network := new(k.VirtualNetwork)
		broker := virtualBroker(t, network)
		prepare(broker)
		p := startVirtualProxy(t, network, broker, nil, settings...)
		synctest.Wait()
		test(t, broker, p)
	})
}

func TestProbeKeepsItsConnectionAndRenewsItsSession(t *testing.T) {
	withScriptedBroker(t, func(b *k.Broker) { acceptPassword(b, "right") }, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy) {
		time.Sleep(10 * time.Minute)
		k.Must(t, p.Ready())
		k.Equal(t, "connections", broker.Connections(), 1)
		k.Equal(t, "probes", len(broker.Requests(kmsg.Metadata)), 118)
		k.Equal(t, "authentications", len(broker.Requests(kmsg.SASLAuthenticate)), 14)

		broker.Script(func(*k.Exchange) { time.Sleep(time.Minute) })
		time.Sleep(25 * time.Second)
		k.Contains(t, fmt.Sprint(p.Ready()), "no broker")
	}, lending(k.SecretFile(t, "right")))
}

func TestProbeOfASASLListenerKeepsItsConnectionWhereTheBrokerAllows(t *testing.T) {
	for name, c := range map[string]struct {
		takesTooNew bool
		connections int
	}{"as Kafka does": {true, 3}, "not otherwise": {false, 14}} {
		t.Run(name, func(t *testing.T) {
			hangUp := func(b *k.Broker) {
				b.Script(func(e *k.Exchange) { e.Hangup = e.Key == kmsg.Metadata || e.Request == nil && !c.takesTooNew })
			}
			withScriptedBroker(t, hangUp, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy) {
				time.Sleep(time.Minute)
				k.Must(t, p.Ready())
				k.Equal(t, "connections", broker.Connections(), c.connections)
			})
		})
	}
}

func TestWrongPasswordIsNotReportedAsASilentCluster(t *testing.T) {
	file := k.SecretFile(t, "wrong")
	withScriptedBroker(t, func(b *k.Broker) { acceptPassword(b, "right") }, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy) {
		wantRejected := func() {
			t.Helper()
			p.Dial().WantClosed()
			k.Equal(t, "status", p.Report().Proxies[0].Status, "authentication_failed")
			said := p.Log() + fmt.Sprintf("%v %+v", p.Ready(), p.Report().Findings)
			k.Contains(t, said, "cannot authenticate", "SASL_AUTHENTICATION_FAILED", "--sasl-password-file")
			k.Equal(t, "the brokers are said not to respond", strings.Contains(strings.ToLower(said), "no broker") || strings.Contains(said, "not respond"), false)
		}
		wantRejected()
		k.Must(t, os.WriteFile(file, []byte("right"), 0o600))
		k.WantCode(t, p.Dial().Produce(topic, small(1)), nil)
		k.Equal(t, "state", findingOf(t, p, "authentication_failed").State, "ended")

		acceptPassword(broker, "changed") // the probe's own session is still good
		wantRejected()
	}, lending(file))
}

func TestClientsRejectedPasswordIsReportedWithoutIt(t *testing.T) {
	broker, p, client := start(t)
	acceptPassword(broker, "right")
	k.Ask[*kmsg.SASLHandshakeResponse](client, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
	resp := k.Ask[*kmsg.SASLAuthenticateResponse](client, &kmsg.SASLAuthenticateRequest{SASLAuthBytes: []byte("\x00app\x00hunter2")})
	k.Equal(t, "error", resp.ErrorCode, kerr.SaslAuthenticationFailed.Code)
	evidence := findingOf(t, p, "client_authentication_failed").Evidence
	k.Contains(t, evidence, "test-client")
	k.Equal(t, "the password is shown", strings.Contains(p.Log()+evidence, "hunter2"), false)
}

func TestProxySendsItsOAuthExtensions(t *testing.T) {
	broker, _, _ := start(t, func(c *config.Config) {
		c.SASLMechanism, c.SASLTokenFile, c.SASLExtensions = "OAUTHBEARER", k.SecretFile(t, "token"), "logicalCluster=lkc-1, identityPoolId=pool-2"
	})
	k.Contains(t, string(broker.Requests(kmsg.SASLAuthenticate)[0].Frame), "\x01auth=Bearer token\x01", "\x01logicalCluster=lkc-1\x01", "\x01identityPoolId=pool-2\x01")
}

func TestWebIdentityRoleKeepsItsSessionNameAcrossRefreshes(t *testing.T) {
	for set, want := range map[string]string{"": "batchfit", "chosen": "chosen"} {
		var names sync.Map
		var refreshes atomic.Int32
		sts := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			names.Store(r.FormValue("RoleSessionName"), true)
			fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>MADEUP%d</AccessKeyId>
<SecretAccessKey>made-up</SecretAccessKey><SessionToken>made-up</SessionToken><Expiration>2001-01-01T00:00:00Z</Expiration></Credentials>
</AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`, refreshes.Add(1))
		}))
		t.Cleanup(sts.Close)
		for name, value := range map[string]string{
			"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_REGION": "eu-west-1", "AWS_PROFILE": "", "AWS_EC2_METADATA_DISABLED": "true",
			"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull, "AWS_ENDPOINT_URL_STS": sts.URL,
			"AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/made-up", "AWS_WEB_IDENTITY_TOKEN_FILE": k.SecretFile(t, "made-up"), "AWS_ROLE_SESSION_NAME": set,
		} {
			t.Setenv(name, value)
		}
		broker := k.NewBroker(t, limit)
		alwaysRespond(broker, &kmsg.SASLAuthenticateResponse{Version: 2, SASLAuthBytes: []byte(`{"version":"2020_10_22"}`)})
		p := proxytest.Start(t, broker.Addr(), func(c *config.Config) { c.SASLMechanism = config.AWSMSKIAM })
		k.WantCode(t, p.Dial().Produce(topic, small(1)), nil)
		k.Equal(t, "the credentials were refreshed", refreshes.Load() > 1, true)
		for name := range names.Range {
			k.Equal(t, "session name", fmt.Sprint(name), want)
		}
	}
}

// requireSASL makes a broker give Metadata only once some client has authenticated.
func requireSASL(broker *k.Broker) {
	var authenticated atomic.Bool
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.SASLAuthenticate {
			authenticated.Store(true)
		}
		e.Hangup = e.Key == kmsg.Metadata && !authenticated.Load()
	})
}

func TestSlowAuthenticationAtAPortWhoseBrokerIsNotKnownYetIsNotCutOff(t *testing.T) {
	withScriptedBroker(t, requireSASL, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy) {
		client := p.DialPort(2)
		k.Ask[*kmsg.SASLHandshakeResponse](client, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
		time.Sleep(5 * time.Second)
		k.Ask[*kmsg.SASLAuthenticateResponse](client, new(kmsg.SASLAuthenticateRequest))
		k.WantCode(t, client.Produce(topic, large(1)), nil)
	})
}

func TestBrokerThatReplacesTheSeedIsLearnedFromAClientsOpenConnection(t *testing.T) {
	t.Parallel()
	old, replacement := k.NewBroker(t, limit), k.NewBroker(t, limit)
	requireSASL(old)
	p := proxytest.Start(t, old.Addr())
	client := p.Dial()
	k.Ask[*kmsg.SASLAuthenticateResponse](client, new(kmsg.SASLAuthenticateRequest))
	advertised(client)
	old.Set(func(s *k.BrokerState) { s.Nodes = []kmsg.MetadataResponseBroker{replacement.Node(2)} })
	advertised(client)
	p.WantLog("broker has a port", replacement.Addr())
	old.Close()
	k.WantCode(t, p.Dial().Produce(topic, large(1)), nil)
	wantStored(t, replacement, large(1))
}

func TestOneClosedConnectionDoesNotMakeTheProbeGiveUpKeepingOne(t *testing.T) {
	withScriptedBroker(t, requireSASL, func(t *testing.T, broker *k.Broker, _ *proxytest.Proxy) {
		time.Sleep(time.Minute)
		var closed atomic.Int32
		broker.Script(func(e *k.Exchange) { e.Hangup = closed.Add(1) <= 2 })
		time.Sleep(time.Minute)
		before := broker.Connections()
		time.Sleep(time.Minute)
		k.Equal(t, "connections", broker.Connections(), before)
	})
}
